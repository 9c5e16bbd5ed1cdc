"""Anthropic's Messages API, served as a chat completion."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

import pydantic_core

from podserve.api.anthropic.protocol import CountRequest, MessagesRequest
from podserve.api.errors import RequestError
from podserve.api.frontend import Frontend
from podserve.api.http.schemas import Json
from podserve.api.http.streaming import Delivery, data_event
from podserve.api.memory_budget import MemoryAccount
from podserve.api.openai.protocol import ChatRequest
from podserve.api.openai.response_builders import ChatResponseBuilder
from podserve.api.openai.serving import prepare_chat
from podserve.api.openai.tokenization import encode

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
PARAMETERS = {"stop": "stop_sequences", "response_format": "output_config.format"}
EMPTY_BLOCKS = {
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
    "text": {"type": "text", "text": ""},
}


async def count_tokens(frontend: Frontend, account: MemoryAccount, body: Any) -> Json:
    request = await account.run_unless_quick(lambda: ChatRequest.parse(CountRequest.parse(body).chat()))
    frontend.check_model(request.model)
    return {"input_tokens": len(await encode(frontend, account, request))}


def _read_message(body: Any) -> tuple[MessagesRequest, Json]:
    """Here `max_tokens` may be more than fits, and the answer then ends with the context."""
    request = MessagesRequest.parse(body)
    return request, request.chat() | {"max_tokens": 1}


async def prepare_message(frontend: Frontend, account: MemoryAccount, body: Any) -> "MessageDelivery":
    request, chat = await account.run_unless_quick(_read_message, body)
    reply = await prepare_chat(frontend, account, chat, request.thinking.budget_tokens)
    asked = reply.generation.choices[0].request
    room = frontend.room_after(asked.prompt)
    asked.max_tokens = min(request.max_tokens, room)
    return MessageDelivery(reply, request.model or frontend.name, fills_context=room < request.max_tokens)


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event({"type": kind, **fields})


def _prose(message: Json) -> list[tuple[str, str]]:
    texts = {"thinking": message.get("reasoning_content"), "text": message.get("content")}
    return [(kind, text) for kind, text in texts.items() if text]


def _input(arguments: str, cut_short: bool) -> Json:
    """It must be an object, whatever the model wrote."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(arguments or "{}", allow_partial=cut_short)
        if isinstance(value, dict) and json.dumps(value, allow_nan=False):
            return value
    return {"INVALID_JSON": arguments}


def _tool_use(call: Json, given: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


class MessageDelivery(Delivery):
    def __init__(self, reply: ChatResponseBuilder, model: str, fills_context: bool) -> None:
        super().__init__(reply)
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._length_reason = "model_context_window_exceeded" if fills_context else "max_tokens"
        self._begun, self._finish_reason = False, ""
        self._index, self._open = -1, ""  # the last block, and its type

    @staticmethod
    def error_body(error: RequestError) -> Json:
        name, bracket, rest = (error.param or "").replace(".function", "").partition("[")
        message = f"{PARAMETERS.get(name, name)}{bracket}{rest}: {error.reason}" if name else error.reason
        if error.code == "context_length_exceeded":
            message = f"prompt is too long: {error.reason}"  # By these words agents know to shorten their history.
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self) -> Json:
        (choice,) = self.reply.whole()["choices"]
        message, self._finish_reason = choice["message"], choice["finish_reason"]
        content = [EMPTY_BLOCKS[kind] | {kind: text} for kind, text in _prose(message)]
        for call in message.get("tool_calls", ()):
            content.append(_tool_use(call, _input(call["function"]["arguments"], self._finish_reason != "tool_calls")))
        return {**self._header, "content": content, **self._stop(), "usage": self._usage()}

    def news(self) -> str:
        events: list[str] = []
        for chunk in self.reply.chunks():
            (choice,) = chunk["choices"]
            self._finish_reason = choice["finish_reason"]
            events += [self._begin(), *self._deltas(choice["delta"])]
        return "".join(events)

    def keep_alive(self) -> str:
        return self._begin() + _event("ping")

    def ending(self, error: RequestError | None) -> str:
        if error:
            return _event("error", error=self.error_body(error)["error"])
        return self._close() + _event("message_delta", delta=self._stop(), usage=self._usage()) + _event("message_stop")

    def _begin(self) -> str:
        """As late as may be, since only the first token tells how much of the prompt was cached."""
        if self._begun:
            return ""
        self._begun = True
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._header | blank | {"usage": self._usage() | {"output_tokens": 0}})

    def _deltas(self, delta: Json) -> Iterator[str]:
        calls = delta.get("tool_calls", ())
        # The rest of the open call comes first, since a block that has been closed can take no more.
        yield from (self._arguments(call) for call in calls if "id" not in call)
        for kind, text in _prose(delta):
            if kind != self._open:
                yield self._start(EMPTY_BLOCKS[kind])
            yield self._delta({"type": f"{kind}_delta", kind: text})
        yield from (self._start(_tool_use(call, {})) + self._arguments(call) for call in calls if "id" in call)

    def _arguments(self, call: Json) -> str:
        return self._delta({"type": "input_json_delta", "partial_json": call["function"]["arguments"]})

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _start(self, block: Json) -> str:
        closing = self._close()
        self._index, self._open = self._index + 1, block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> str:
        return _event("content_block_stop", index=self._index) if self._open else ""

    def _stop(self) -> Json:
        sequence = self.reply.generation.choices[0].stop_string
        reasons = {"length": self._length_reason, "tool_calls": "tool_use"}
        reason = reasons.get(self._finish_reason, "stop_sequence" if sequence else "end_turn")
        return {"stop_reason": reason, "stop_sequence": sequence if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self.reply.usage_chunk()["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage["completion_tokens"],
        }
