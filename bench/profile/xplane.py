"""Reads kernels and programs from the profiler's own format."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from podserve.bench.profile.attribution import as_symbol
from podserve.bench.profile.trace import Event, Instruction
from podserve.protos.profile_pb2 import HloComputation, HloInstruction, HloModule, HloProto, XPlane, XSpace, XStat

MOST_EVENTS = 60_000  # They take about 500 KB in a file.
KERNEL_STATS = {"hlo_module", "hlo_op", "name", "tf_op", "kernel_details", "memcpy_details", "cuda_graph_id"}
DEVICE_LINES = ("Stream", "XLA Ops")  # of a GPU and of a TPU
CONTROL_FLOW = {"while", "conditional", "call", "async-start"}
LAUNCH_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "async-done"}
LOCAL_ID = 2**32  # Above that, an instruction's id may hold its computation's.


def read_events(space: XSpace) -> tuple[list[dict[str, Any]], list[Event]]:
    """The first device's distinct kernels, and their last runs."""
    devices = [plane for plane in space.planes if any(line.name.startswith(DEVICE_LINES) for line in plane.lines)]
    plane = devices[0] if devices else next(plane for plane in space.planes if plane.name == "/host:CPU")
    lines = [line for line in plane.lines if line.name.startswith(DEVICE_LINES) or not devices]
    timed = ((line.timestamp_ns + event.offset_ps // 1000, event) for line in lines for event in line.events)
    latest = heapq.nlargest(MOST_EVENTS, timed, key=lambda pair: pair[0])[::-1]

    names = {number: stat.name.decode(errors="replace") for number, stat in plane.stat_metadata.items()}
    kernels: dict[tuple, int] = {}
    events = []
    for start, event in latest:
        metadata = plane.event_metadata[event.metadata_id]
        stats = _read_stats((*metadata.stats, *event.stats), names)
        if devices or "hlo_op" in stats:  # A CPU's kernels are among all else that its threads do.
            kept = [(name, value) for name, value in stats.items() if name in KERNEL_STATS]
            kernel = kernels.setdefault((("kernel", metadata.name.decode(errors="replace")), *kept), len(kernels))
            launch = stats.get("correlation_id", 0)
            events.append(Event(kernel, start - latest[0][0], event.duration_ps // 1000, launch))
    if devices and len(latest) == MOST_EVENTS and events[0].launch:  # The first graph may have lost its beginning.
        events = [event for event in events if event.launch != events[0].launch]
    return list(map(dict, kernels)), events


def _read_stats(stats: Iterable[XStat], names: dict[int, str]) -> dict[str, Any]:
    values = {}
    for stat in stats:
        if kind := stat.WhichOneof("value"):
            value = names.get(stat.ref_value, "") if kind == "ref_value" else getattr(stat, kind)
            values[names.get(stat.metadata_id, "")] = value.decode(errors="replace") if type(value) is bytes else value
    return values


def read_programs(space: XSpace, kernels: Collection[dict[str, Any]]) -> dict[str, list[Instruction]]:
    """The optimized programs that launched these kernels, by name.

    A trace holds all the programs of its process, under other ids than its kernels give. So of several with one name,
    that is taken whose instructions name the most kernels.
    """
    launched = defaultdict(set)
    for kernel in kernels:
        launched[kernel.get("hlo_module", "")].add(as_symbol(kernel["kernel"]))
    namesakes = defaultdict(list)
    for plane in space.planes:
        for module in _modules(plane, launched):
            computations = {computation.id: computation for computation in module.computations}
            namesakes[module.name].append(list(_instructions(module, computations, module.entry_computation_id)))

    def best_match(name: str) -> list[Instruction]:
        return max(namesakes[name], key=lambda program: sum(as_symbol(part.name) in launched[name] for part in program))

    return {name: best_match(name) for name in namesakes}


def _modules(plane: XPlane, wanted: Collection[str]) -> Iterator[HloModule]:
    if plane.name == "/host:metadata":
        for metadata in plane.event_metadata.values():
            if metadata.name.decode().partition("(")[0] in wanted:  # The program's id follows in brackets.
                yield from (HloProto.FromString(stat.bytes_value).module for stat in metadata.stats if stat.bytes_value)


def _instructions(module: HloModule, computations: dict[int, HloComputation], number: int) -> Iterator[Instruction]:
    """Those that may launch a kernel, with the body of each loop or branch once in its place."""
    instructions = list(computations[number].instructions)
    places = {id_ % LOCAL_ID: place for place, id_ in enumerate(module.schedule.sequences[number].instruction_ids)}
    instructions.sort(key=lambda instruction: places.get(instruction.id % LOCAL_ID, 0))
    for instruction in instructions:
        if instruction.opcode in CONTROL_FLOW:
            for called in instruction.called_computation_ids:
                yield from _instructions(module, computations, called)
        if instruction.opcode not in LAUNCH_NOTHING:
            opcode = instruction.custom_call_target or instruction.opcode
            yield Instruction(instruction.name, opcode, _scope(instruction, computations))


def _scope(instruction: HloInstruction, computations: dict[int, HloComputation]) -> str:
    """A fusion has the scope of its root, and where XLA made that itself, the commonest of its other parts."""
    if instruction.metadata.op_name:
        return instruction.metadata.op_name
    parts = (part for called in instruction.called_computation_ids for part in computations[called].instructions)
    scopes = Counter(part.metadata.op_name for part in parts if part.metadata.op_name)
    return max(scopes, key=scopes.__getitem__, default="")
