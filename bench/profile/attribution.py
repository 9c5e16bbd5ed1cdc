"""Finds the instruction that launched each kernel, whose scope tells the part of the model.

The profiler names the instruction of a kernel that is launched alone. Of those in a CUDA graph it names only the
program. But they run in about the program's order, and XLA names most after their instructions. So the two sequences
are aligned, as a diff does, which also places the libraries' kernels between.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from podserve.bench.profile.trace import Instruction, Trace

CUBLAS_KERNEL = re.compile("nvjet|cublas|cutlass|xmma|gemv|gemmk")
SAME_NAME, SAME_KIND, POSSIBLE = 12, 7, 3  # what a match is worth
SKIP_COST = 1  # of an instruction within a graph that launches nothing
MOST_DISPLACED = 8  # instructions, for a kernel that overlaps others
MOSAIC_SUFFIX = "_mosaic_gpu_kernel"


def find_instructions(trace: Trace) -> list[Instruction | None]:
    """One for each event."""
    by_name = {(module, part.name): part for module, program in trace.programs.items() for part in program}
    found: list[Instruction | None] = []
    graphs = defaultdict(list)  # the indices of each launch's events
    for index, event in enumerate(trace.events):
        kernel = trace.kernels[event.kernel]
        module = kernel.get("hlo_module")
        found.append(by_name.get((module or "", kernel.get("hlo_op", ""))))
        if module in trace.programs and (not found[-1] or "cuda_graph_id" in kernel):
            graphs[module, event.launch].append(index)

    @functools.cache
    def align_once(module: str, names: tuple[str, ...]) -> list[Instruction | None]:
        return align(names, trace.programs[module])

    for (module, _), indices in graphs.items():
        names = tuple(trace.kernels[trace.events[index].kernel]["kernel"] for index in indices)
        for index, instruction in zip(indices, align_once(module, names), strict=True):
            found[index] = instruction
    return found


def align(kernels: Sequence[str], program: Sequence[Instruction]) -> list[Instruction | None]:
    """The kernels may be any stretch of the program.

    One that is left over may have started out of turn, and takes a free instruction of its kind nearby. Or else, as
    when a library launches two, it is given to the instruction before it.
    """
    worth = _worth_of_matches(set(kernels), program)
    skips = SKIP_COST * np.arange(len(program) + 1, dtype=np.int32)
    best = np.zeros((len(kernels) + 1, len(program) + 1), np.int32)  # for so many kernels and so many instructions
    for row, kernel in enumerate(kernels, 1):
        best[row, 1:] = np.maximum(best[row - 1, 1:], best[row - 1, :-1] + worth[kernel])
        best[row] = np.maximum.accumulate(best[row] + skips) - skips

    found: list[Instruction | None] = [None] * len(kernels)
    is_free, left_over = np.ones(len(program), bool), []
    row, column = len(kernels), int(best[-1].argmax())
    while row:
        if not column or best[row, column] == best[row - 1, column]:
            row -= 1
            found[row] = program[column - 1] if column else None
            left_over.append((row, column))
        elif best[row, column] == best[row - 1, column - 1] + worth[kernels[row - 1]][column - 1]:
            row, column = row - 1, column - 1
            found[row], is_free[column] = program[column], False
        else:
            column -= 1

    for row, column in left_over:
        nearby = np.arange(max(column - MOST_DISPLACED, 0), min(column + MOST_DISPLACED, len(program)))
        fits = nearby[is_free[nearby] & (worth[kernels[row]][nearby] >= SAME_KIND)]
        if len(fits):
            nearest = fits[abs(fits - column).argmin()]
            found[row], is_free[nearest] = program[nearest], False
    return found


def kind_of(name: str) -> str:
    """A kernel's or an instruction's name, without the numbers that make it unique."""
    return re.sub(r"(_+\d+)+$", "", as_symbol(name))


def as_symbol(name: str) -> str:
    return re.sub(r"[.\-]", "_", name)


def _worth_of_matches(kernels: set[str], program: Sequence[Instruction]) -> dict[str, np.ndarray]:
    """For each kernel, with each instruction. Equal fusions share the kernel of the first, and so its name."""
    names = np.array([as_symbol(instruction.name) for instruction in program])
    kinds = np.array([kind_of(instruction.name) for instruction in program])
    opcodes = np.array([instruction.opcode for instruction in program])
    scopes = np.array([instruction.scope for instruction in program])
    is_mosaic, is_cublas = np.strings.startswith(opcodes, "mosaic"), np.strings.startswith(opcodes, "__cublas")
    worth = {}
    for kernel in kernels:
        is_same_kind = kinds == kind_of(kernel)
        is_possible = opcodes != "fusion"
        if kernel.startswith("Mem"):
            is_same_kind = np.strings.startswith(opcodes, "copy")
        elif CUBLAS_KERNEL.search(kernel):
            is_same_kind = is_cublas
        elif "mosaic" in kernel:
            is_named = np.strings.find(scopes, f"/{kernel.removesuffix(MOSAIC_SUFFIX)}/") >= 0
            is_same_kind = is_mosaic & is_named if is_named.any() else is_mosaic
            is_possible &= ~is_named.any()
        elif is_same_kind.any():
            is_possible = ~is_possible
        worth[kernel] = np.select([names == kernel, is_same_kind, is_possible], [SAME_NAME, SAME_KIND, POSSIBLE], 0)
    return worth
