"""Checks each kernel that the device can run against the XLA reference, and times it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from podserve.kernels.registry import Operation, Row
from podserve.worker.distributed.mesh import StageMesh

TOLERANCE = 0.02  # of a token's output, or of a state. Two right kernels differ by about 0.004 in bfloat16.


class Measured(NamedTuple):
    outputs: Mapping[str, np.ndarray]  # Each row, such as a token's, is compared on its own.
    seconds: float  # of one call
    fault: str | None = None  # one that needs no reference to be seen


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def work(self) -> tuple[int, int]:
        """The bytes of cache that must be moved, and the FLOPs."""

    def unsupported_reason(self, kernel: Any, device: jax.Device) -> str | None: ...

    def lower(self, kernel: Any, mesh: StageMesh, is_reference: bool) -> jax.stages.Lowered:
        """A program that calls the kernel some times."""

    def run(self, kernel: Any, mesh: StageMesh, is_reference: bool, program: jax.stages.Compiled) -> Measured: ...


def check_kernels(device: jax.Device, operation: Operation, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    """A result for each case and kernel. Its verdict is reference, right, wrong, failed or skipped."""
    mesh = StageMesh([device])
    rows = mesh.kernels.rows(operation)[::-1]  # The reference was the last.
    with ThreadPoolExecutor() as threads:  # Compiling takes far longer than running.
        programs = [[_compile(threads, case, row, mesh, not index) for index, row in enumerate(rows)] for case in cases]
        wait(program for of_case in programs for program in of_case if isinstance(program, Future))

    for case, of_case in zip(cases, programs, strict=True):
        cache_bytes, flops = case.work()
        reference = None
        for row, program in zip(rows, of_case, strict=True):
            result = {"operation": str(operation), "case": case.name, "kernel": row.title}
            if isinstance(program, str):
                yield result | {"verdict": "skipped", "reason": program}
                continue
            try:
                measured = case.run(row.load(), mesh, reference is None, program.result())
            except Exception as error:  # The other kernels are still worth knowing about.
                yield result | {"verdict": "failed", "reason": " ".join(repr(error).split())[:500]}
                if reference is None:
                    break
                continue
            seconds = measured.seconds
            rates = {"seconds": seconds, "bytes_per_second": cache_bytes / seconds, "flops_per_second": flops / seconds}
            yield result | rates | _judge(measured, reference)
            reference = reference or measured


def _compile(threads: Executor, case: Case, row: Row, mesh: StageMesh, is_reference: bool) -> Future | str:
    """The program to come, or the reason why the kernel does not take the case."""
    kernel = row.load()
    if reason := case.unsupported_reason(kernel, next(iter(mesh.places))):
        return reason
    try:  # Tracing holds the GIL, so more threads would not help it.
        return threads.submit(case.lower(kernel, mesh, is_reference).compile)
    except Exception as error:
        failed: Future = Future()
        failed.set_exception(error)
        return failed


def _judge(measured: Measured, reference: Measured | None) -> dict[str, Any]:
    if measured.fault:
        return {"verdict": "wrong", "reason": measured.fault}
    for name, values in measured.outputs.items():
        if not np.isfinite(values).all():
            return {"verdict": "wrong", "reason": f"its {name} is not finite"}
    if reference is None:
        return {"verdict": "reference"}
    errors = {name: _worst_row(values, reference.outputs[name]) for name, values in measured.outputs.items()}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] < TOLERANCE:
        return {"verdict": "right", "error": errors[worst]}
    return {"verdict": "wrong", "error": errors[worst], "reason": f"its {worst} differs"}


def _worst_row(values: np.ndarray, reference: np.ndarray) -> float:
    within_row = tuple(range(1, values.ndim))
    differences = np.square(values - reference).sum(axis=within_row)
    return float(np.sqrt(differences / np.square(reference).sum(axis=within_row)).max(initial=0))
