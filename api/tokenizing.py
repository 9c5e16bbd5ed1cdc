"""Text to token ids and back, in vLLM's shapes. No engine is needed, and the context is no limit.

These are slow for long texts, so they work in threads.
"""

import asyncio
from typing import Any

from pydantic import Field, StrictInt

from ..config.limits import MAX_PROMPT_TOKENS, MAX_TOKENIZED_CHARACTERS
from .bodies import Body, Json
from .conversation import Conversation
from .detokenizer import Detokenizer
from .errors import RequestError
from .frontend import Frontend


class TokenizeRequest(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeRequest, Conversation):
    add_special_tokens: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[StrictInt] = Field(max_length=MAX_PROMPT_TOKENS, fail_fast=True)


async def encode(frontend: Frontend, source: str | Conversation, add_special_tokens: bool = False) -> list[int]:
    if isinstance(source, str):
        text, field, to_ids = source, "prompt", frontend.tokenizer.encode
    else:
        pictures = await frontend.images.open(source)
        text, field = await asyncio.to_thread(frontend.images.render, source, pictures), "messages"
        to_ids = frontend.tokenizer.encode_rendered
    if len(text) > MAX_TOKENIZED_CHARACTERS:
        raise RequestError(f"There may be {MAX_TOKENIZED_CHARACTERS} characters at most.", field)
    return await asyncio.to_thread(to_ids, text, add_special_tokens)


async def tokenize(frontend: Frontend, body: Any) -> Json:
    chat = isinstance(body, dict) and body.get("messages") is not None
    request = await asyncio.to_thread(lambda: TokenizeChat.parse(body) if chat else TokenizeText.parse(body))
    frontend.check_model(request.model)
    tokens = await encode(
        frontend, request.prompt if isinstance(request, TokenizeText) else request, request.add_special_tokens
    )
    capacity, spell = frontend.dispatcher.fleet.capacity, frontend.tokenizer.spell
    spelt = await asyncio.to_thread(lambda: [spell(it) for it in tokens]) if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": capacity and capacity.max_model_len,
        "tokens": tokens,
        "token_strs": spelt,
    }


async def detokenize(frontend: Frontend, body: Any) -> Json:
    return await asyncio.to_thread(_detokenize, frontend, body)


def _detokenize(frontend: Frontend, body: Any) -> Json:
    request = DetokenizeRequest.parse(body)
    frontend.check_model(request.model)
    frontend.tokenizer.check(request.tokens, "tokens")
    # The tokenizer's own decoder would hold the GIL throughout.
    pieces = Detokenizer(frontend.tokenizer, skip_special_tokens=False, begins_text=True)
    return {"prompt": "".join([pieces.push(token) for token in request.tokens]) + pieces.flush()}
