"""From the body of a request to its reply, checked and ready to start."""

import asyncio
from typing import Any

from .errors import RequestError
from .frontend import Frontend
from .replies import ChatReply, CompletionReply
from .schemas import ChatRequest, CompletionRequest


def check_model(frontend: Frontend, name: str | None) -> None:
    if name and name != frontend.name:
        raise RequestError(f"This server has only {frontend.name}.", "model", 404, "model_not_found")


async def open_completion(frontend: Frontend, body: Any) -> CompletionReply:
    request = CompletionRequest.parse(body)
    check_model(frontend, request.model)
    params = request.params()
    prompts = await asyncio.to_thread(frontend.encode, request.prompt, request.n, request.add_special_tokens)
    return CompletionReply(request, frontend.prepare(prompts, params), frontend.tokenizer, frontend.name)


async def open_chat(frontend: Frontend, body: Any) -> ChatReply:
    request = ChatRequest.parse(body)
    check_model(frontend, request.model)
    params = request.params()
    prompt = await asyncio.to_thread(frontend.encode_chat, request)
    return ChatReply(request, frontend.prepare([prompt], params, chat=True), frontend.tokenizer, frontend.name)
