"""From the body of a request to its reply, checked and ready to start."""

import asyncio
from typing import Any

from ..config.limits import MAX_ECHOED_LOGPROBS, MAX_PROMPT_TOKENS
from .errors import RequestError
from .frontend import Frontend
from .images.pictures import Picture
from .params import SamplingParams
from .replies import ChatReply, CompletionReply
from .schemas import ChatRequest, CompletionRequest
from .thinking_budget import ThinkingBudget
from .tools.plan import check_tools, constrain, expect
from .tools.reader import Expected


def _check_size(prompts: list[list[int]], params: SamplingParams) -> None:
    """Copies of prompts and their log-probabilities are built on the event loop, so their size is bounded."""
    tokens = sum(map(len, prompts)) * params.n
    if tokens > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"Prompt tokens times n may be {MAX_PROMPT_TOKENS} at most.", "n" if params.n > 1 else "prompt"
        )
    if params.prompt_logprobs is not None and tokens * (params.prompt_logprobs + 1) > MAX_ECHOED_LOGPROBS:
        raise RequestError(f"Prompt tokens times n times (logprobs + 1) may be {MAX_ECHOED_LOGPROBS} at most.", "echo")


def _read_completion(frontend: Frontend, body: Any) -> tuple[CompletionRequest, str, SamplingParams, list[list[int]]]:
    """Slow for long texts."""
    request = CompletionRequest.parse(body)
    adapter, params = frontend.check_model(request.model), request.params()
    return request, adapter, params, frontend.encode(request.prompt, request.n, request.add_special_tokens)


async def open_completion(frontend: Frontend, body: Any) -> CompletionReply:
    request, adapter, params, prompts = await asyncio.to_thread(_read_completion, frontend, body)
    _check_size(prompts, params)
    generation = frontend.prepare(prompts, params, adapter=adapter)
    return CompletionReply(request, generation, frontend.tokenizer, request.model or frontend.name)


def _plan_chat(
    frontend: Frontend, request: ChatRequest, pictures: list[Picture], structured: bool
) -> tuple[list[int], Expected]:
    """Slow for long texts."""
    if not request.functions():
        request.tools = []  # A model that saw them would call them, whatever tool_choice says.
    check_tools(frontend.tokenizer, request, structured)
    prompt = frontend.images.render(request, pictures)
    return frontend.encode_rendered(prompt), expect(frontend.tokenizer, request, prompt, structured)


async def open_chat(frontend: Frontend, body: Any, thinking_budget: int | None = None) -> ChatReply:
    request = await asyncio.to_thread(ChatRequest.parse, body)
    adapter, params = frontend.check_model(request.model), request.params()
    tokenizer, structure = frontend.tokenizer, params.structured_outputs
    pictures = await frontend.images.open(request)
    prompt, expected = await asyncio.to_thread(_plan_chat, frontend, request, pictures, bool(structure))
    if structure or expected.calls:
        in_thread = frontend.grammars.aside if structure else asyncio.to_thread
        params.structured_outputs = await in_thread(constrain, tokenizer, request, expected, structure)
    _check_size([prompt], params)
    generation = frontend.prepare(
        [prompt],
        params,
        chat=True,
        limit_field="max_completion_tokens" if request.max_completion_tokens else "max_tokens",
        markers=expected.markers,
        continues=request.continue_final_message,
        adapter=adapter,
    )
    await frontend.images.attach(generation, pictures)
    if thinking_budget is not None and expected.thinking:
        for choice in generation.choices:
            choice.interject = ThinkingBudget(tokenizer, expected.thinking, expected.thinks_already, thinking_budget)
    return ChatReply(request, generation, tokenizer, request.model or frontend.name, expected)
