"""Runs the lines of a file that have no result yet."""

import contextlib
import itertools
import logging
import os
import queue
import random
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from podserve.api.errors import RequestError
from podserve.cluster.offline.batch.input import Line, parse_line, read_lines
from podserve.cluster.offline.batch.origin import Origins
from podserve.cluster.offline.batch.output import Results, output_path
from podserve.config.errors import SetupError
from podserve.config.settings import Settings

if TYPE_CHECKING:
    from podserve.cluster.offline.engine import LocalEngine

log = logging.getLogger(__name__)


class BatchJob:
    """Use it within `results.opened()`: first `reject_malformed`, and then `run` if any lines are left."""

    def __init__(self, source: str, output: str, settings: Settings, defaults: Mapping[str, Any]) -> None:
        self.output = output_path(output)
        with contextlib.suppress(OSError):
            local_source = os.path.expanduser(source.removeprefix("file://"))  # noqa: PTH111 (It never raises.)
            if self.output.is_file() and self.output.samefile(local_source):
                raise SetupError("--output is the same file as --input. Choose another.")
        self.lines = read_lines(source)
        origins = Origins(settings)
        self.results = Results(self.output, self.lines, settings, defaults, origins)
        self.settings = origins.pinned  # for the engine
        self._defaults = defaults

    @property
    def is_finished(self) -> bool:
        return len(self.results.done) == len(self.lines)

    def reject_malformed(self) -> Iterator[tuple[int, RequestError]]:
        """Gives each such line's number and error. It needs no model, which may take minutes to load."""
        wrapped_by_default = self._first_line_is_wrapped()
        for number in self._pending():
            line = parse_line(self.lines[number])
            if line.wrapped is None:
                line.wrapped = wrapped_by_default
            if line.custom_id is not None and not line.error:
                first_use = self.results.line_by_custom_id.setdefault(line.custom_id, number)
                if first_use != number:
                    line.error = RequestError(f"Line {first_use} has the same one.", "custom_id")
            if line.error:
                self.results.add(number, line, line.error)
                yield number, line.error

    def run(self, engine: "LocalEngine") -> Iterator[tuple[int, RequestError | None]]:
        """Gives each line's number, and its error if it failed, once its result is written."""
        pending = self._pending()
        running: dict[Future[Any], tuple[int, Line]] = {}
        finished = queue.SimpleQueue[Future[Any]]()
        while True:
            for number in itertools.islice(pending, self.settings.max_queued_requests - len(running)):
                line = parse_line(self.lines[number])
                future = engine.respond(line.body or {}, line.chat, self._defaults_for(number))
                running[future] = number, line
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            number, line = running.pop(future)
            outcome = _outcome(number, future)
            self.results.add(number, line, outcome)
            yield number, outcome if isinstance(outcome, RequestError) else None

    def _pending(self) -> Iterator[int]:
        return (number for number in self.lines if number not in self.results.done)

    def _first_line_is_wrapped(self) -> bool:
        """The first that can be read at all."""
        for text in self.lines.values():
            wrapped = parse_line(text).wrapped
            if wrapped is not None:
                return wrapped
        return False

    def _defaults_for(self, number: int) -> Mapping[str, Any]:
        if self.settings.seed is None:
            return self._defaults
        # Left to the frontend, a resumed run would draw the first run's seeds again, for other lines.
        return {**self._defaults, "seed": random.Random(f"{self.settings.seed} {number}").getrandbits(64)}


def _outcome(number: int, future: Future[dict[str, Any]]) -> dict[str, Any] | RequestError:
    try:
        return future.result()
    except RequestError as error:
        if error.status == 503:  # Every other line would fail too, through no fault of its own.
            raise SetupError(f"{error} Run the same command to go on.") from None
        return error
    except Exception as error:
        log.exception("Line %d met a fault in podserve.", number)
        return RequestError(repr(error), status=500)
