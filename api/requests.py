"""From the body of a request to its reply, checked and ready to start."""

import asyncio
from collections.abc import Collection
from typing import Any

from ..config.limits import MAX_ECHOED_LOGPROBS, MAX_PROMPT_TOKENS
from .errors import RequestError
from .frontend import Frontend
from .generation import Generation
from .images.pictures import Picture
from .params import SamplingParams
from .replies import ChatReply, CompletionReply
from .schemas import ChatRequest, CompletionRequest, GenerationRequest
from .tools.plan import Budget, check_tools, constrain, expect
from .tools.reader import Expected


def check_model(frontend: Frontend, name: str | None) -> str:
    """Returns the adapter that it names, if it names one."""
    if not name or name == frontend.name:
        return ""
    if name not in frontend.adapters:
        served = ", ".join([frontend.name, *frontend.adapters])
        raise RequestError(f"This server has only {served}.", "model", 404, "model_not_found")
    return name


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
    continues = getattr(request, "continue_final_message", False)
    return frontend.prepare(
        prompts, params, chat, limit_field, markers, continues, check_model(frontend, request.model)
    )


async def open_completion(frontend: Frontend, body: Any) -> CompletionReply:
    request = await asyncio.to_thread(CompletionRequest.parse, body)
    check_model(frontend, request.model)
    params = request.params()
    prompts = await asyncio.to_thread(frontend.encode, request.prompt, request.n, request.add_special_tokens)
    generation = _prepare(frontend, request, prompts, params)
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
    check_model(frontend, request.model)
    params, tokenizer = request.params(), frontend.tokenizer
    structure = params.structured_outputs
    pictures = await frontend.images.open(request)
    prompt, expected = await asyncio.to_thread(_plan_chat, frontend, request, pictures, bool(structure))
    in_thread = frontend.grammars.aside if structure else asyncio.to_thread
    params.structured_outputs = await in_thread(constrain, tokenizer, request, expected, structure)
    generation = _prepare(frontend, request, [prompt], params, expected.markers)
    await frontend.images.attach(generation, pictures)
    if thinking_budget is not None and expected.thinking:
        for choice in generation.choices:
            choice.interject = Budget(tokenizer, expected.thinking, expected.thinks_already, thinking_budget)
    return ChatReply(request, generation, tokenizer, request.model or frontend.name, expected)
