"""A choice that is being answered, with all that is needed to go on with it in any engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

from podserve.api.engine_client.link import EngineLink
from podserve.api.engine_client.weights import Weights, can_share_cache
from podserve.api.errors import RequestError
from podserve.api.structured_output.manager import Guide
from podserve.common.capacity import PROOF_TOKENS
from podserve.protos.engine_pb2 import EngineStatus, Output, Request

Listener = Callable[[Output | RequestError], None]
Interjection = Callable[[list[int], int], list[int]]  # From an answer and its limit, tokens that the Api adds to it.
STRIKES = 2  # crashes with no progress between them, after which it runs alone


@dataclass
class Origin:
    """Shared by the choices of a request, so that one reply never mixes two sets of weights."""

    weights: Weights | None = None  # of the engine that made the first token of any


@dataclass(eq=False)
class RequestState:
    request: Request
    listener: Listener
    interject: Interjection | None = None
    guide: Guide | None = None
    tokens: list[int] = field(default_factory=list)
    link: EngineLink | None = None  # None while it waits for an engine
    lender: EngineLink | None = None  # which holds its prompt's cache
    origin: Origin = field(default_factory=Origin)
    strikes: int = 0
    moves: int = 0  # away from an engine that failed with it, since its last token
    is_moving: bool = False  # It was placed without regard to any queue's limit, and has made no token since.

    def next_attempt(self, link: EngineLink) -> Request:
        request, self.link = self.request, link
        if self.lender and not can_share_cache(self.lender.status, link.status, request.adapter):
            self.end_lease()
        request.attempt += 1
        request.output[:] = self.tokens
        request.alone, request.hand_over = self.strikes >= STRIKES, link.status.role == "prefill"
        if self.tokens:
            request.sampling.ClearField("prompt_logprobs")  # They came with the first token.
        return request

    def difference(self, status: EngineStatus) -> str | None:
        """Why that engine's tokens would not belong with those that the request has, if they would not."""
        weights = self.origin.weights
        return weights.difference(status, self.request.adapter) if weights and status.model_digest else None

    def add(self, token: int, link: EngineLink) -> None:
        self.tokens.append(token)
        if not self.origin.weights:
            self.origin.weights = Weights.of(link.status, self.request.adapter)
        self.moves, self.is_moving = 0, False
        self.end_lease()
        if self.strikes and len(self.tokens) >= len(self.request.output) + PROOF_TOKENS:
            self.strikes = 0

    def end_lease(self) -> None:
        if self.lender:
            self.lender.cancel([self.request.id])
            self.request.ClearField("lease")
            self.lender = None
