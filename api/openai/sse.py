"""A completion or a chat completion over HTTP, with OpenAI's server-sent events."""

from collections.abc import Iterator
from typing import Any

from podserve.api.errors import RequestError
from podserve.api.http.json_writer import EVENT_ENCODER, fragments
from podserve.api.http.schemas import Json
from podserve.api.http.streaming import QUICK_VALUES, StreamableResponse, data_event
from podserve.api.openai.response_builders import ResponseBuilder

DONE_EVENT = "data: [DONE]\n\n"


def _event_fragments(chunks: list[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from fragments(chunk, EVENT_ENCODER)
        yield "\n\n"


class OpenAIResponse(StreamableResponse):
    def __init__(self, builder: ResponseBuilder[Any]) -> None:
        super().__init__(builder.generation, builder.account, builder.request.stream)
        self._builder = builder

    def whole_body(self) -> Json:
        return self._builder.whole()

    def unsent_values(self) -> int:
        return self._builder.unsent_values()

    def new_events(self) -> str:
        return "".join(map(data_event, self._builder.chunks()))

    def large_events(self) -> Iterator[str] | None:
        if self._builder.has_token_details and self.unsent_values() > QUICK_VALUES:
            return _event_fragments(self._builder.chunks())
        return None

    def keep_alive_event(self) -> str:
        return ": keep-alive\n\n"

    def last_events(self, error: RequestError | None) -> str:
        if error:
            return data_event(error.body()) + DONE_EVENT
        if self._builder.request.stream_options.include_usage:
            return data_event(self._builder.usage_chunk()) + DONE_EVENT
        return DONE_EVENT
