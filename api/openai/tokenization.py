"""Text to token ids and back, in vLLM's shapes. No engine is needed, and the context is no limit.

These are slow for long texts, so they work in threads.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field, StrictInt

from podserve.api.errors import RequestError
from podserve.api.frontend import Frontend
from podserve.api.http.json_writer import BATCH_ITEMS, LazyText
from podserve.api.http.schemas import Json, RequestBody
from podserve.api.memory_budget import MemoryAccount
from podserve.api.openai.conversation import Conversation
from podserve.api.openai.serving import RENDERING_COPIES
from podserve.api.tokenizer.detokenizer import Detokenizer
from podserve.api.tokenizer.long_texts import encode_text
from podserve.config.limits import MAX_PROMPT_TOKENS, MAX_TOKENIZED_CHARACTERS


class TokenizeRequest(RequestBody):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeRequest, Conversation):
    add_special_tokens: bool = False


class DetokenizeRequest(RequestBody):
    model: str | None = None
    tokens: list[StrictInt] = Field(max_length=MAX_PROMPT_TOKENS, fail_fast=True)


async def encode(
    frontend: Frontend, account: MemoryAccount, source: str | Conversation, add_special_tokens: bool = False
) -> Sequence[int]:
    if isinstance(source, str):
        text, field, to_ids = source, "prompt", frontend.tokenizer.encode
    else:
        rendering_bytes = RENDERING_COPIES * account.held
        images = await frontend.images.open(account, source)
        text = await account.run(rendering_bytes, frontend.images.render, source, images)
        field, to_ids = "messages", frontend.tokenizer.encode_rendered
        await account.reserve(sys.getsizeof(text))
    if len(text) > MAX_TOKENIZED_CHARACTERS:
        raise RequestError(f"There may be {MAX_TOKENIZED_CHARACTERS} characters at most.", field)
    return await encode_text(account, frontend.tokenizer.backend, lambda piece: to_ids(piece, add_special_tokens), text)


async def tokenize(frontend: Frontend, account: MemoryAccount, body: Any) -> Json:
    is_chat = isinstance(body, dict) and body.get("messages") is not None
    request = await account.run_unless_quick(lambda: (TokenizeChat if is_chat else TokenizeText).parse(body))
    frontend.check_model(request.model)
    source = request.prompt if isinstance(request, TokenizeText) else request
    tokens = await encode(frontend, account, source, request.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": frontend.max_model_len,
        "tokens": iter(tokens),
        "token_strs": map(frontend.tokenizer.spell, tokens) if request.return_token_strs else None,
    }


async def detokenize(frontend: Frontend, account: MemoryAccount, body: Any) -> Json:
    request = await account.run_unless_quick(DetokenizeRequest.parse, body)
    frontend.check_model(request.model)
    await account.run_unless_quick(frontend.tokenizer.check, request.tokens, "tokens")
    return {"prompt": LazyText(_text_pieces(frontend, request.tokens))}


def _text_pieces(frontend: Frontend, tokens: list[int]) -> Iterator[str]:
    """The tokenizer's own decoder would hold the GIL throughout."""
    detokenizer = Detokenizer(frontend.tokenizer, skip_special_tokens=False, begins_text=True)
    for batch in itertools.batched(tokens, BATCH_ITEMS):
        yield "".join([detokenizer.push(token) for token in batch])
    yield detokenizer.flush()
