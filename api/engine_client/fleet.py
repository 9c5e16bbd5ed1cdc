"""The engines that an Api knows, and whether they can serve."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from podserve.api.engine_client.link import EngineLink
from podserve.api.engine_client.request_state import RequestState
from podserve.api.engine_client.weights import can_share_cache
from podserve.api.errors import RequestError
from podserve.common.capacity import longest_sequence
from podserve.common.validation import validation_error
from podserve.protos.channels import Endpoint
from podserve.protos.engine_pb2 import EngineStatus, Output
from podserve.protos.worker_pb2 import Capacity

log = logging.getLogger(__name__)

FIND_SECONDS = 1


class Fleet:
    def __init__(
        self,
        model: str,
        on_outputs: Callable[[EngineLink, Iterable[Output]], None],
        on_status: Callable[[EngineLink], None],
    ) -> None:
        self.links: list[EngineLink] = []
        self.capacity: Capacity | None = None  # of the smallest engine that answers, when there last was one
        self._model, self._on_outputs, self._on_status = model, on_outputs, on_status

    def add(self) -> EngineLink:
        self.links.append(EngineLink(self._on_outputs, self._note))
        return self.links[-1]

    def ready(self, prefill: bool = False) -> list[EngineLink]:
        return self._in_state("ready", prefill)

    def draining(self) -> list[EngineLink]:
        return self._in_state("draining", prefill=False)

    def validation_error(self, status: EngineStatus, state: RequestState) -> str | None:
        """Why an engine could not finish a request, as far as that is known yet."""
        if status.model != self._model:
            return f"The engines now serve {status.model}."
        if difference := state.difference(status):
            return difference
        return validation_error(state.request, status.capacity) if status.HasField("capacity") else None

    def final_validation_error(self, state: RequestState) -> str | None:
        """Why it is no use for a request to wait. None if an engine that is on its way may suit it."""
        if not all(link.status.state for link in self.links):
            return None
        reason = None
        for status in self._answering():
            if status.will_retry:  # It will read its files again.
                return None
            if status.state in ("waiting_for_capacity", "starting", "ready"):
                reason = self.validation_error(status, state)
                if reason is None:
                    return None
        return reason

    @property
    def may_recover(self) -> bool:
        """It has served, and not every engine has given up. Serve replaces one that is gone."""
        return bool(self.capacity) and any(it.state != "failed" or it.will_retry for it in self._answering())

    def unavailable(self) -> RequestError:
        status = self._answering()[0]
        return RequestError(f"The engine is not ready: {status.error or f'it is {status.state}.'}", status=503)

    async def statuses(self) -> list[EngineStatus]:
        """Those that answer come first."""
        links = [link for link in self.links if link.status.state]
        fresh = await asyncio.gather(*(link.fresh_status() for link in links))
        prefill = [self._checked(status) for status in fresh if status.role == "prefill"]
        return ([status for status in fresh if status.role != "prefill"] or self._answering()) + prefill

    async def stay_connected(self, find: Callable[[], Awaitable[Iterable[Endpoint]]]) -> None:
        """Keep a stream to each engine that `find` has named, for as long as it answers."""
        last_error = ""
        async with asyncio.TaskGroup() as streams:
            while True:
                try:
                    found, last_error = set(await find()), ""
                except Exception as error:
                    if repr(error) != last_error:  # Or else a lasting one would be logged every second.
                        log.exception("The search for engines failed, and goes on.")
                    found, last_error = set(), repr(error)
                for endpoint in found - {link.endpoint for link in self.links}:
                    streams.create_task(self.add().converse(endpoint))
                await asyncio.sleep(FIND_SECONDS)

    def _in_state(self, state: str, prefill: bool) -> list[EngineLink]:
        """During a redeploy, some may have another model than this Api's tokenizer."""
        links = [link for link in self.links if link.status.state == state and link.status.model == self._model]
        return [link for link in links if (link.status.role == "prefill") == prefill]

    def _answering(self) -> list[EngineStatus]:
        """Of the engines that are to produce answers, or else one that stands for them."""
        known = [link.status for link in self.links if link.status.state and link.status.role != "prefill"]
        return known or [EngineStatus(state="unreachable" if self.capacity else "starting")]

    def _checked(self, prefill: EngineStatus) -> EngineStatus:
        ready = self.ready()
        if prefill.state != "ready" or not ready or any(can_share_cache(prefill, link.status) for link in ready):
            return prefill
        error = "No decode engine has its weights, types and block size, so it gets no requests."
        return EngineStatus(role=prefill.role, pid=prefill.pid, state="incompatible", error=error)

    def _note(self, link: EngineLink) -> None:
        if link.status.state == "unreachable":
            self.links.remove(link)
        self.capacity = min((it.status.capacity for it in self.ready()), key=longest_sequence, default=self.capacity)
        self._on_status(link)
