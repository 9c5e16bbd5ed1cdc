"""The analysis of a GPU's trace, on a made-up one in the profiler's format. test_suite.py takes a real one of a CPU."""

import dataclasses
import random

import pytest

from podserve.bench.profile.attribution import align
from podserve.bench.profile.report import describe_trace, profile_steps
from podserve.bench.profile.trace import Instruction, Trace, read_traces, write_traces
from podserve.bench.profile.xplane import read_events
from podserve.cli.main import run
from podserve.protos.profile_pb2 import XSpace

LAYERS = 3
# An instruction's name, opcode and scope, and the kernels that it launches, with the microseconds of each.
LAYER = [
    ("input_reduce_fusion", "fusion", "rsqrt", {"input_reduce_fusion_0": 1}),
    ("custom-call", "__cublas$lt$matmul", "mamba/dot_general", {"nvjet_tst": 10, "cublasLt::splitKreduce": 2}),
    ("pallas_call", "mosaic_gpu_v2", "mamba/recurrence/pallas_call", {"decode_mosaic_gpu_kernel": 20}),
    ("cublas-gemm", "__cublas$lt$matmul", "experts/dot_general", {"nvjet_tst": 3}),
    ("sort", "sort", "experts/sort", {"sort_0_1": 4}),
    ("mpmd_map", "mosaic_gpu_v2", "experts/jit(f)/pallas_call", {"grouped_matmul_mosaic_gpu_kernel": 30}),
    ("loop_multiply_fusion", "fusion", "experts/mlp/mul", {"loop_multiply_fusion_0": 5}),
]
PROGRAM = [
    Instruction(f"{name}.{layer}", opcode, f"jit(backbone_1)/layer {layer}/{scope}")
    for layer in range(LAYERS)
    for name, opcode, scope, _ in LAYER
]
KERNELS = [kernel for *_, kernels in LAYER for kernel in kernels.items()] * LAYERS


def gpu_trace(steps):
    """Each step is a graph and the LM head, with a gap of 1 µs after each kernel. The first step is held up."""
    space = XSpace()
    plane = space.planes.add(name="/device:GPU:0")
    line, clock, numbers = plane.lines.add(name="Stream #13(Compute)"), 0, {}

    def number(table, name):
        table[numbers.setdefault(name, len(numbers))].name = name.encode()
        return numbers[name]

    for step in range(steps):
        for kernel, microseconds in [*KERNELS, ("gemm_fusion_dot", 50)]:
            event = line.events.add(metadata_id=number(plane.event_metadata, kernel), offset_ps=clock * 10**6)
            event.duration_ps = microseconds * 10**6
            clock += microseconds + (1 if step else 100)
            module = "jit_head_1" if kernel == "gemm_fusion_dot" else "jit_backbone_1"
            for name, value in {"hlo_module": module, "hlo_op": "command_buffer_1"}.items():
                stat = event.stats.add(metadata_id=number(plane.stat_metadata, name))
                stat.ref_value = number(plane.stat_metadata, value)
            event.stats.add(metadata_id=number(plane.stat_metadata, "correlation_id"), uint64_value=step + 1)
    return Trace("1 user", LAYERS, 108e-6, 60e-6, *read_events(space), {"jit_backbone_1": PROGRAM})


def test_the_kernels_of_a_graph_are_told_apart_by_their_place_in_the_program():
    profile = profile_steps(gpu_trace(steps=6))
    assert (profile.program, profile.steps) == ("backbone_1", 4)
    microseconds_and_launches = {
        "recurrent projections and norm": (3 * 12, 3 * 2),
        "recurrent kernels": (3 * 20, 3),
        "experts and routing": (3 * 37, 3 * 3),
        "dense MLP and shared experts": (3 * 5, 3),
        "LM head and sampling": (50, 1),
        "other": (3, 3),
        "idle": (25, 0),
    }
    for part, (microseconds, launches) in microseconds_and_launches.items():
        assert profile.of_part(part) == pytest.approx((microseconds * 1e-6, launches)), part


@pytest.mark.parametrize("seed", range(5))
def test_a_graph_may_be_any_stretch_of_a_program_in_which_some_instructions_launch_nothing(seed):
    rng = random.Random(seed)
    program = [Instruction(f"{rng.choice('abcd')}_fusion.{index}", "fusion", "") for index in range(200)]
    launched = [instruction for instruction in program[rng.randrange(80) : -40] if rng.random() < 0.9]
    assert align([instruction.name.replace(".", "_") for instruction in launched], program) == launched


def test_kernels_that_overlap_may_start_out_of_turn():
    names = "norm", "route", "shared", "gate_up", "down"
    program = [
        Instruction(f"mpmd_map.{layer}{place}", "mosaic_gpu_v2", f"layer {layer}/{name}/mpmd_map")
        for layer in range(3)
        for place, name in enumerate(names)
    ]
    launched = [program[index] for index in (0, 1, 2, 3, 4, 5, 7, 6, 8, 9, 10, 11, 13, 12, 14)]
    assert align([f"{part.scope.split('/')[1]}_mosaic_gpu_kernel" for part in launched], program) == launched


def test_a_kept_trace_is_reported_again(tmp_path, capsys):
    traces, path = [gpu_trace(steps=4), gpu_trace(steps=1)], tmp_path / "shape.json.gz"
    write_traces(path, traces)
    assert read_traces(path) == traces
    assert run(["bench", "profile", str(path)]) == 0
    printed = capsys.readouterr().out
    assert describe_trace(traces[0]) in printed and "no whole step" in printed
    assert "The experts take 0.111 ms against 0.060, which is 27% of the gap." in printed

    assert "which is 51% of the gap" in describe_trace(dataclasses.replace(traces[0], untraced_seconds=208e-6))

    whole = path.read_bytes()
    for damaged in (b"{}", whole[:-20], whole[:10] + b"\xff" + whole[11:]):
        path.write_bytes(damaged)
        assert run(["bench", "profile", str(path)]) == 1
        assert "is damaged, or not a trace" in capsys.readouterr().err
    assert run(["bench", "profile", str(tmp_path)]) == 1
    assert "Name files in the folder" in capsys.readouterr().err
