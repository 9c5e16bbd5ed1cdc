"""Answers the lines of a file that have no result yet."""

import contextlib
import itertools
import logging
import os
import queue
import random
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from podserve.api.errors import RequestError
from podserve.cli.progress import Phases, console
from podserve.cluster.offline.batch.input import Line, parse_line, read_lines
from podserve.cluster.offline.batch.origin import Origins
from podserve.cluster.offline.batch.output import Results, output_path
from podserve.config.errors import SetupError
from podserve.config.settings import Settings

if TYPE_CHECKING:
    from podserve.cluster.offline.engine import LocalEngine

log = logging.getLogger(__name__)


def answer_file(
    source: str,
    output: str,
    settings: Settings,
    defaults: Mapping[str, Any],
    start: Callable[[Settings], "LocalEngine"],
) -> int:
    """Returns the exit code."""
    target = output_path(output)
    with contextlib.suppress(OSError):
        if target.is_file() and target.samefile(os.path.expanduser(source.removeprefix("file://"))):  # noqa: PTH111
            raise SetupError("--output is the same file as --input. Choose another.")
    lines, origins = read_lines(source), Origins(settings)
    results = Results(target, lines, settings, defaults, origins)
    with results.opened():
        if results.done:
            console.print(f"{target} already has results for {len(results.done):,} of {len(lines):,} lines.")
        if results.unchecked and len(results.done) < len(lines):
            console.print(
                f"{results.unchecked:,} of them do not record the model's files, so only its name is compared."
            )
        _reject_malformed(lines, results)
        if len(results.done) < len(lines):
            with contextlib.closing(start(origins.pinned)) as engine:
                _answer_the_rest(engine, lines, results, settings, defaults)
    console.print(f"{len(lines) - results.failures:,} answered and {results.failures:,} failed, in {target}")
    return 1 if results.failures else 0


def _reject_malformed(lines: Mapping[int, str], results: Results) -> None:
    """Before the model loads, which may take minutes."""
    kinds = (parse_line(text).wrapped for text in lines.values())
    usual = next((wrapped for wrapped in kinds if wrapped is not None), False)
    for number in (number for number in lines if number not in results.done):
        line = parse_line(lines[number])
        if line.wrapped is None:
            line.wrapped = usual
        if line.custom_id is not None and not line.error:
            owner = results.owners.setdefault(line.custom_id, number)
            line.error = None if owner == number else RequestError(f"Line {owner} has the same one.", "custom_id")
        if line.error:
            _report(results, number, line, line.error)


def _answer_the_rest(
    engine: "LocalEngine", lines: Mapping[int, str], results: Results, settings: Settings, defaults: Mapping[str, Any]
) -> None:
    waiting = (number for number in lines if number not in results.done)
    live: dict[Future[Any], tuple[int, Line]] = {}
    finished = queue.SimpleQueue[Future[Any]]()
    with Phases() as phases:
        while True:
            phases.show("answering", len(results.done), len(lines), f"{len(results.done):,} of {len(lines):,} lines")
            for number in itertools.islice(waiting, settings.max_queued_requests - len(live)):
                line = parse_line(lines[number])
                future = engine.answer(line.body or {}, line.chat, {**defaults, **_own_seed(settings, number)})
                live[future] = number, line
                future.add_done_callback(finished.put)
            if not live:
                return
            number, line = live.pop(future := finished.get())
            try:
                reply = future.result()
            except RequestError as error:
                if error.status == 503:  # Every other line would fail too, through no fault of its own.
                    raise SetupError(f"{error} Run the same command to go on.") from None
                _report(results, number, line, error)
            except Exception as error:
                log.exception("Line %d met a fault in podserve.", number)
                _report(results, number, line, RequestError(repr(error), status=500))
            else:
                results.add(number, line, reply)


def _own_seed(settings: Settings, number: int) -> dict[str, int]:
    """Left to the frontend, a resumed run would draw the first run's seeds again, for other lines."""
    return {} if settings.seed is None else {"seed": random.Random(f"{settings.seed} {number}").getrandbits(64)}


def _report(results: Results, number: int, line: Line, error: RequestError) -> None:
    console.print(f"Line {number}: {error}", style="red")
    results.add(number, line, error)
