"""A trace's typical step: its time by part of the model, and by kernel."""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from podserve.bench.profile.attribution import find_instructions, kind_of
from podserve.bench.profile.trace import Trace
from podserve.common.tables import format_table

TOP_KERNELS = 12
STALLED = 2  # times the median step. The profiler itself holds up a program's first run.
BACKBONE = "jit_backbone_", "jit_multi_step_"  # how the names of the programs with layers begin
EXPERTS, HEAD, OTHER, IDLE = "experts and routing", "LM head and sampling", "other", "idle"
PARTS = {  # by `jax.named_scope`. The innermost counts.
    "recurrence": "recurrent kernels",
    "mamba": "recurrent projections and norm",
    "gated delta": "recurrent projections and norm",
    "experts": EXPERTS,
    "attention": "attention and its projections",
    "mlp": "dense MLP and shared experts",
    "head": HEAD,
}
CONTAINERS = {"while", "conditional", "call"}  # Where these have events, they span those of their bodies.


class Launch(NamedTuple):
    start_ns: int
    duration_ns: int
    module: str
    instruction: str  # with the graph that it is in
    part: str
    layer: str
    label: str  # the kind of kernel, and the JAX operation that it came from


@dataclass(frozen=True)
class Profile:
    """The means over the steps of one program."""

    program: str
    steps: int
    seconds: dict[tuple[str, str], float]  # by part and kernel
    launches: dict[tuple[str, str], float]
    layers: dict[str, int]  # how many have each part

    def of_part(self, part: str) -> tuple[float, float]:
        """Its seconds and its launches."""
        keys = [key for key in self.seconds if key[0] == part]
        return sum(self.seconds[key] for key in keys), sum(self.launches.get(key, 0) for key in keys)


def profile_steps(trace: Trace) -> Profile | None:
    """Of the program that ran most often, or None if the trace has no whole step."""
    by_program = defaultdict(list)
    for step in _whole_steps(_launches(trace)):
        by_program[step[0].module].append(step)
    if not by_program:
        return None
    program, steps = max(by_program.items(), key=lambda item: len(item[1]))
    longest = STALLED * statistics.median(step[-1].start_ns - step[0].start_ns for step in steps)
    steps = [step for step in steps if step[-1].start_ns - step[0].start_ns <= longest]
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    launches: dict[tuple[str, str], float] = defaultdict(float)
    layers = defaultdict(set)
    for *step, next_step in steps:
        busy_until = step[0].start_ns
        for launch in step:  # Where kernels overlap, the time goes to the earlier, so that the parts sum to the step.
            end = launch.start_ns + launch.duration_ns
            seconds[IDLE, ""] += max(launch.start_ns - busy_until, 0) / 1e9 / len(steps)
            seconds[launch.part, launch.label] += max(end - max(launch.start_ns, busy_until), 0) / 1e9 / len(steps)
            launches[launch.part, launch.label] += 1 / len(steps)
            busy_until = max(busy_until, end)
            if launch.layer:
                layers[launch.part].add(launch.layer)
        seconds[IDLE, ""] += max(next_step.start_ns - busy_until, 0) / 1e9 / len(steps)
    counts = {part: len(own) for part, own in layers.items()}
    return Profile(program.removeprefix("jit_"), len(steps), dict(seconds), dict(launches), counts)


def _launches(trace: Trace) -> list[Launch]:
    launches = []
    for event, instruction in zip(trace.events, find_instructions(trace), strict=True):
        if instruction and instruction.opcode in CONTAINERS and not event.launch:
            continue
        kernel = trace.kernels[event.kernel]
        module = kernel.get("hlo_module", "")
        scope = instruction.scope if instruction else kernel.get("name") or kernel.get("tf_op", "")
        names = scope.split("/")
        part = next((PARTS[name] for name in reversed(names) if name in PARTS), OTHER)
        if module.startswith(("jit_head", "jit_sample", "jit_greedy")):
            part = HEAD
        layer = next((name for name in names if name.startswith("layer ")), "")
        label = f"{kind_of(kernel['kernel'])[:60]} {re.sub(r'[^a-z_].*', '', names[-1])}".strip()
        name = f"{kernel.get('hlo_op')} {instruction.name if instruction else kernel['kernel']}"
        launches.append(Launch(event.start_ns, event.duration_ns, module, name, part, layer, label))
    return launches


def _whole_steps(launches: list[Launch]) -> list[list[Launch]]:
    """Each runs from a launch that the layers' program makes once a step to the next step's, which it ends with.

    Steps that sample nothing have no other program between them, so nothing else tells where one begins.
    """
    by_module = defaultdict(list)
    for index, launch in enumerate(launches):
        if launch.module.startswith(BACKBONE):
            by_module[launch.module].append(index)
    steps = []
    for module, indices in by_module.items():
        counts = Counter(launches[index].instruction for index in indices)
        usual = statistics.mode(counts.values())  # Most instructions are in no loop, and launch one kernel.
        once_a_step = [name for name, count in counts.items() if count == usual]
        marker = once_a_step[len(once_a_step) // 2]  # The small kernels at either end may start in any order.
        starts = [index for index in indices if launches[index].instruction == marker]
        for start, end in itertools.pairwise(starts):
            step = launches[start : end + 1]
            if all(launch.module == module or not launch.module.startswith(BACKBONE) for launch in step):
                steps.append(step)
    return steps


def describe_trace(trace: Trace, top: int = TOP_KERNELS) -> str:
    profile = profile_steps(trace)
    if not profile:
        return f"{trace.workload}: the trace holds no whole step."
    total = sum(profile.seconds.values())
    launches = sum(profile.launches.values())
    lines = [
        f"{trace.workload}: {profile.steps} steps of {profile.program}, each {total * 1e3:.3f} ms against a roofline "
        f"of {trace.roofline_seconds * 1e3:.3f}, with {launches / trace.layers:.1f} launches a layer."
    ]
    if trace.untraced_seconds < total:  # The profiler slows the launch of every kernel, which shows as idle time.
        lines.append(f"Without the profiler, a step took {trace.untraced_seconds * 1e3:.3f} ms.")
    gap = min(total, trace.untraced_seconds) - trace.roofline_seconds
    if trace.experts_roofline_seconds and gap > 0:
        experts, _ = profile.of_part(EXPERTS)
        share = (experts - trace.experts_roofline_seconds) / gap
        lines.append(
            f"The experts take {experts * 1e3:.3f} ms against {trace.experts_roofline_seconds * 1e3:.3f}, "
            f"which is {share:.0%} of the gap."
        )

    rows = []
    for part in dict.fromkeys([*PARTS.values(), HEAD, OTHER, IDLE]):
        seconds, launches = profile.of_part(part)
        per_layer = f"{launches / profile.layers[part]:.1f}" if part in profile.layers and part != OTHER else ""
        if seconds:
            rows.append([part, f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}", f"{launches:.0f}", per_layer])
    lines.append(format_table(["Part", "ms", "Share", "Launches", "In each of its layers"], rows))

    rows = []
    for key in sorted(profile.launches, key=profile.seconds.__getitem__, reverse=True)[:top]:
        seconds, launches = profile.seconds[key], profile.launches[key]
        rows.append([f"{seconds * 1e3:.3f}", f"{launches:.0f}", f"{seconds / launches * 1e6:.1f}", *key])
    lines.append(format_table(["ms", "Launches", "µs each", "Part", "Kernel and operation"], rows))
    return "\n".join(lines)
