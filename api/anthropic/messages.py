"""`/v1/messages`, served as a chat completion."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

import pydantic_core

from podserve.api.anthropic.protocol import CountTokensRequest, MessagesRequest
from podserve.api.errors import RequestError
from podserve.api.frontend import Frontend
from podserve.api.http.schemas import Json
from podserve.api.http.streaming import StreamableResponse, data_event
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
PARAM_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}  # by the chat request's
EMPTY_BLOCKS = {
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
    "text": {"type": "text", "text": ""},
}


async def count_tokens(frontend: Frontend, account: MemoryAccount, body: Any) -> Json:
    request = await account.run_unless_quick(lambda: ChatRequest.parse(CountTokensRequest.parse(body).to_openai()))
    frontend.check_model(request.model)
    return {"input_tokens": len(await encode(frontend, account, request))}


async def prepare_message(frontend: Frontend, account: MemoryAccount, body: Any) -> "MessagesResponse":
    request = await account.run_unless_quick(MessagesRequest.parse, body)
    chat_body = await account.run_unless_quick(request.to_openai)
    # Here `max_tokens` may be more than fits, and the output then ends with the context. So it is set afterwards.
    builder = await prepare_chat(frontend, account, chat_body | {"max_tokens": 1}, request.thinking.budget_tokens)
    engine_request = builder.generation.choices[0].request
    room = frontend.room_after(engine_request.prompt)
    engine_request.max_tokens = min(request.max_tokens, room)
    return MessagesResponse(builder, request.model or frontend.name, fills_context=room < request.max_tokens)


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event({"type": kind, **fields})


def _texts(message: Json) -> list[tuple[str, str]]:
    """The texts of a chat's message or delta, each with the type of its block."""
    texts = {"thinking": message.get("reasoning_content"), "text": message.get("content")}
    return [(kind, text) for kind, text in texts.items() if text]


def _tool_input(arguments: str, is_cut_short: bool) -> Json:
    """It must be an object, whatever the model wrote."""
    try:
        value = pydantic_core.from_json(arguments or "{}", allow_partial=is_cut_short)
        json.dumps(value, allow_nan=False)  # A number may have overflowed.
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}


def _tool_use(call: Json, tool_input: Json) -> Json:
    """Not with the chat's id: Kimi's has characters that Anthropic bars, and repeats once a history is shortened."""
    call_id = f"toolu_{uuid.uuid4().hex[:24]}"
    return {"type": "tool_use", "id": call_id, "name": call["function"]["name"], "input": tool_input}


class MessagesResponse(StreamableResponse):
    def __init__(self, builder: ChatResponseBuilder, model: str, fills_context: bool) -> None:
        super().__init__(builder.generation, builder.account, builder.request.stream)
        self._builder = builder
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._fills_context = fills_context
        self._has_started = False
        self._finish_reason: str | None = None  # the chat's
        self._block_index, self._block_type = -1, ""  # of the last block

    @staticmethod
    def error_body(error: RequestError) -> Json:
        name, bracket, rest = (error.param or "").replace(".function", "").partition("[")
        message = f"{PARAM_NAMES.get(name, name)}{bracket}{rest}: {error.reason}" if name else error.reason
        if error.code == "context_length_exceeded":
            message = f"prompt is too long: {error.reason}"  # By these words agents know to shorten their history.
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole_body(self) -> Json:
        (choice,) = self._builder.whole()["choices"]
        message, self._finish_reason = choice["message"], choice["finish_reason"]
        content = [EMPTY_BLOCKS[kind] | {kind: text} for kind, text in _texts(message)]
        for call in message.get("tool_calls", ()):
            tool_input = _tool_input(call["function"]["arguments"], is_cut_short=self._finish_reason != "tool_calls")
            content.append(_tool_use(call, tool_input))
        return {**self._header, "content": content, **self._stop_fields(), "usage": self._usage()}

    def unsent_values(self) -> int:
        return self._builder.unsent_values()

    def new_events(self) -> str:
        events: list[str] = []
        for chunk in self._builder.chunks():
            (choice,) = chunk["choices"]
            self._finish_reason = choice["finish_reason"]
            events += [self._start_message(), *self._block_events(choice["delta"])]
        return "".join(events)

    def keep_alive_event(self) -> str:
        return self._start_message() + _event("ping")

    def last_events(self, error: RequestError | None) -> str:
        if error:
            return _event("error", error=self.error_body(error)["error"])
        message_delta = _event("message_delta", delta=self._stop_fields(), usage=self._usage())
        return self._stop_block() + message_delta + _event("message_stop")

    def _start_message(self) -> str:
        """Once, and as late as may be, since only the first token tells how much of the prompt was cached."""
        if self._has_started:
            return ""
        self._has_started = True
        usage = self._usage() | {"output_tokens": 0}
        message: Json = {**self._header, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=message)

    def _block_events(self, delta: Json) -> Iterator[str]:
        calls = delta.get("tool_calls", ())
        # The rest of the open call comes first, since a block that has been stopped can take no more.
        for call in calls:
            if "id" not in call:
                yield self._arguments_delta(call)
        for kind, text in _texts(delta):
            if kind != self._block_type:
                yield self._start_block(EMPTY_BLOCKS[kind])
            yield self._block_delta({"type": f"{kind}_delta", kind: text})
        for call in calls:
            if "id" in call:
                yield self._start_block(_tool_use(call, {}))
                yield self._arguments_delta(call)

    def _arguments_delta(self, call: Json) -> str:
        return self._block_delta({"type": "input_json_delta", "partial_json": call["function"]["arguments"]})

    def _block_delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _start_block(self, block: Json) -> str:
        stop = self._stop_block()
        self._block_index += 1
        self._block_type = block["type"]
        return stop + _event("content_block_start", index=self._block_index, content_block=block)

    def _stop_block(self) -> str:
        return _event("content_block_stop", index=self._block_index) if self._block_type else ""

    def _stop_fields(self) -> Json:
        stop_string = self._generation.choices[0].stop_string
        if self._finish_reason == "length":
            reason = "model_context_window_exceeded" if self._fills_context else "max_tokens"
        elif self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._builder.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage["completion_tokens"],
        }
