"""What is kept of a JAX trace: one device's kernels, and the instructions of the programs that ran them."""

import dataclasses
import gzip
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from podserve.config.errors import SetupError


class Event(NamedTuple):
    kernel: int  # an index in `Trace.kernels`
    start_ns: int
    duration_ns: int
    launch: int  # All the kernels of one launch of a CUDA graph have the same.


class Instruction(NamedTuple):
    name: str
    opcode: str  # or, for a custom call, its target
    scope: str  # JAX's name stack, such as jit(backbone_1)/layer 3/attention/dot_general


@dataclass(frozen=True)
class Trace:
    workload: str
    layers: int
    roofline_seconds: float  # of one step
    experts_roofline_seconds: float  # the routed experts' part of that
    kernels: list[dict[str, Any]]  # each one's name under "kernel", and the profiler's stats
    events: list[Event]  # in order of their starts
    programs: dict[str, list[Instruction]]  # by `hlo_module`, each in the order in which it runs
    untraced_seconds: float = math.inf  # of one step in the timed run, or somewhat more


def write_traces(path: Path, traces: Sequence[Trace]) -> None:
    path.write_bytes(gzip.compress(json.dumps([vars(trace) for trace in traces]).encode(), compresslevel=6))


def read_traces(path: Path) -> list[Trace]:
    try:
        return [_with_types(Trace(**fields)) for fields in json.loads(gzip.decompress(path.read_bytes()))]
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, TypeError) as error:
        raise SetupError(f"{path} is damaged, or not a trace from `podserve bench suite --profile`: {error}") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Name files in the folder of --profile.") from None


def _with_types(trace: Trace) -> Trace:
    programs = {name: [Instruction(*fields) for fields in program] for name, program in trace.programs.items()}
    return dataclasses.replace(trace, events=[Event(*fields) for fields in trace.events], programs=programs)
