"""From the body of a request to its reply, checked and ready to start."""

import asyncio
from collections.abc import Collection
from typing import Any

from ..config.limits import MAX_ECHOED_LOGPROBS, MAX_PROMPT_TOKENS
from .errors import RequestError
from .frontend import Frontend
from .generation import Generation
from .params import SamplingParams
from .replies import ChatReply, CompletionReply
from .schemas import ChatRequest, CompletionRequest, GenerationRequest
from .tools.plan import check_tools, constrain, expect
from .tools.reader import Expected


def check_model(frontend: Frontend, name: str | None) -> None:
    if name and name != frontend.name:
        raise RequestError(f"This server has only {frontend.name}.", "model", 404, "model_not_found")


def _prepare(
    frontend: Frontend,
    request: GenerationRequest,
    prompts: list[list[int]],
    params: SamplingParams,
    markers: Collection[str] = (),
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
    return frontend.prepare(prompts, params, chat, limit_field, markers)


async def open_completion(frontend: Frontend, body: Any) -> CompletionReply:
    request = await asyncio.to_thread(CompletionRequest.parse, body)
    check_model(frontend, request.model)
    params = request.params()
    prompts = await asyncio.to_thread(frontend.encode, request.prompt, request.n, request.add_special_tokens)
    return CompletionReply(request, _prepare(frontend, request, prompts, params), frontend.tokenizer, frontend.name)


def _plan_chat(frontend: Frontend, request: ChatRequest, params: SamplingParams) -> tuple[list[int], Expected]:
    """Slow for long texts and large schemas. It gives `params` their grammar."""
    tokenizer, structure = frontend.tokenizer, params.structured_outputs
    if not request.functions():
        request.tools = []  # A model that saw them would call them, whatever tool_choice says.
    check_tools(tokenizer, request)
    prompt = tokenizer.render(request)
    expected = expect(tokenizer, request, prompt, structured=bool(structure))
    params.structured_outputs = constrain(tokenizer, request, expected, structure)
    return frontend.encode_rendered(prompt), expected


async def open_chat(frontend: Frontend, body: Any) -> ChatReply:
    request = await asyncio.to_thread(ChatRequest.parse, body)
    check_model(frontend, request.model)
    params = request.params()
    prompt, expected = await asyncio.to_thread(_plan_chat, frontend, request, params)
    generation = _prepare(frontend, request, [prompt], params, expected.markers)
    return ChatReply(request, generation, frontend.tokenizer, frontend.name, expected)
