"""From the body of a request to its reply, checked and ready to start."""

import asyncio
from typing import Any

from ..config.limits import MAX_ECHOED_LOGPROBS, MAX_PROMPT_TOKENS
from .errors import RequestError
from .frontend import Frontend
from .generation import Generation
from .params import SamplingParams
from .replies import ChatReply, CompletionReply
from .schemas import ChatRequest, CompletionRequest, GenerationRequest


def check_model(frontend: Frontend, name: str | None) -> None:
    if name and name != frontend.name:
        raise RequestError(f"This server has only {frontend.name}.", "model", 404, "model_not_found")


def _prepare(
    frontend: Frontend, request: GenerationRequest, prompts: list[list[int]], params: SamplingParams
) -> Generation:
    """Copies of prompts and their log-probabilities are built on the event loop, so their size is bounded."""
    chat, tokens = isinstance(request, ChatRequest), sum(map(len, prompts)) * params.n
    if tokens > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"Prompt tokens times n may be {MAX_PROMPT_TOKENS} at most.", "n" if params.n > 1 else "prompt"
        )
    if params.prompt_logprobs is not None and tokens * (params.prompt_logprobs + 1) > MAX_ECHOED_LOGPROBS:
        raise RequestError(f"Prompt tokens times n times (logprobs + 1) may be {MAX_ECHOED_LOGPROBS} at most.", "echo")
    limit_field = "max_completion_tokens" if getattr(request, "max_completion_tokens", None) else "max_tokens"
    return frontend.prepare(prompts, params, chat, limit_field)


async def open_completion(frontend: Frontend, body: Any) -> CompletionReply:
    request = CompletionRequest.parse(body)
    check_model(frontend, request.model)
    params = request.params()
    prompts = await asyncio.to_thread(frontend.encode, request.prompt, request.n, request.add_special_tokens)
    return CompletionReply(request, _prepare(frontend, request, prompts, params), frontend.tokenizer, frontend.name)


async def open_chat(frontend: Frontend, body: Any) -> ChatReply:
    request = ChatRequest.parse(body)
    check_model(frontend, request.model)
    params = request.params()
    prompt = await asyncio.to_thread(frontend.encode_chat, request)
    return ChatReply(request, _prepare(frontend, request, [prompt], params), frontend.tokenizer, frontend.name)
