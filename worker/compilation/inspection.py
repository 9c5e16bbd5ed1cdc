"""Finds the two things that make a step slow whatever its batch: work on a whole pool, and waits for the host.

It follows each pool from its parameter to the output that overwrites it. On the way, a pool may only be gathered from,
updated in place, or handed to a Pallas kernel. A lowered program shows what our code asks for. Only a compiled one also
shows the copies and transposes that XLA adds.

It sees how large each piece of a pool is, but not how many are taken: indices or a loop that name every block pass.
"""

import enum
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.stages import Compiled, Lowered

from podserve.worker.compilation.hlo import Computation, Instruction, Module, Path
from podserve.worker.distributed.mesh import shard_shape

KERNEL = re.compile(r"mosaic_gpu|tpu_custom_call")
HOST_OPCODES = "infeed", "outfeed"
HOST_CALL = re.compile(r"callback|MoveToHost|annotate_device_placement")
HOST_MEMORY = "S(5)"  # in the layout of a compiled array
BRANCHES = "branch_computations", "true_computation", "false_computation"
# The scopes that may wait on a GPU. docs/internals/kernels.md has each among its known limits.
KNOWN_WAITS = ("expert passes",)


class Fault(enum.StrEnum):
    POOL = "works on a whole pool"
    NOT_IN_PLACE = "is not updated in place"
    LOOP = "waits for the host to read its condition"
    BRANCH = "waits for the host to choose a branch"
    HOST = "calls on the host"


class Finding(NamedTuple):
    fault: Fault
    subject: str
    source: str = ""

    @classmethod
    def of(cls, fault: Fault, instruction: Instruction) -> "Finding":
        type_ = "" if instruction.type.startswith("(") else f" {instruction.type}"
        return cls(fault, f"{instruction.opcode} {instruction.name}{type_}", instruction.source)

    @property
    def is_known(self) -> bool:
        return self.fault == Fault.LOOP and self.source.endswith(tuple(f"{scope}/while" for scope in KNOWN_WAITS))

    def __str__(self) -> str:
        return f"{self.subject} {self.fault}" + (f" ({self.source})" if self.source else "")


def inspect_program(program: Compiled | Lowered, pools: Sequence[jax.ShapeDtypeStruct], platform: str) -> list[Finding]:
    """`pools` has the types of the arguments that the program must update in place."""
    if isinstance(program, Lowered):
        text, shapes = program.as_text("hlo", debug_info=True), [pool.shape for pool in pools]
    else:
        text, shapes = program.as_text() or "", [shard_shape(pool) for pool in pools]
    return inspect_module(Module(text), shapes, platform)


def inspect_module(module: Module, pool_shapes: Sequence[tuple[int, ...]], platform: str) -> list[Finding]:
    return list(dict.fromkeys([*_PoolFollower(module).findings(pool_shapes), *_waits(module, platform)]))


class _Form(enum.Enum):
    """What an array has to do with a pool."""

    POOL = enum.auto()
    UPDATED = enum.auto()  # the pool, which the current fusion has written to
    COMPUTED = enum.auto()  # from all of a pool. In a fusion that is free, so long as only a part is then taken.


_Forms = dict[Path, _Form]  # of the arrays in a value that come from a pool


class _PoolFollower:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._found: list[Finding] = []

    def findings(self, pool_shapes: Sequence[tuple[int, ...]]) -> list[Finding]:
        entry, missing = self._module.entry, Counter(pool_shapes)
        parameters = {int(one.operands[0]): one for one in entry.instructions.values() if one.opcode == "parameter"}
        # A weight may have a pool's shape, but is never overwritten.
        pools = {path: number for path, number in self._module.aliases.items() if parameters[number].shape in missing}
        arguments: list[_Forms] = [{(): _Form.POOL} if n in pools.values() else {} for n in range(len(parameters))]
        results = self._follow(entry, arguments)
        missing -= Counter(parameters[number].shape for path, number in pools.items() if path in results)
        return self._found + [Finding(Fault.NOT_IN_PLACE, f"a pool of {list(shape)}") for shape in missing]

    def _follow(self, computation: Computation, arguments: list[_Forms], fusion: Instruction | None = None) -> _Forms:
        forms: dict[str, _Forms] = {}
        for name, instruction in computation.instructions.items():
            if instruction.opcode == "parameter":
                forms[name] = arguments[int(instruction.operands[0])]
                continue
            operands = [] if instruction.opcode == "constant" else [forms[one] for one in instruction.operands]
            forms[name] = self._apply(instruction, operands, computation, fusion) if any(operands) else {}
        return forms[computation.root.name]

    def _apply(
        self, instruction: Instruction, operands: list[_Forms], computation: Computation, fusion: Instruction | None
    ) -> _Forms:
        """The forms of an instruction's result, if some of its operands come from a pool."""
        module, first, only_first = self._module, operands[0], not any(operands[1:])
        match instruction.opcode:
            case "tuple":
                return _in_tuple(operands)
            case "get-tuple-element":
                return {path[1:]: form for path, form in first.items() if path[:1] == instruction.numbers("index")}
            case "bitcast" | "opt-barrier":
                return first
            case "reshape" | "bitcast-convert" if fusion or not module.is_compiled:  # XLA keeps only those that copy.
                return first
            case "scatter" | "dynamic-update-slice" if only_first and _touches_part(instruction, computation):
                return {(): _Form.UPDATED} if fusion and first[()] == _Form.POOL else first
            case "gather" | "dynamic-slice" if only_first and _touches_part(instruction, computation):
                return {}
            case "call":
                (called,) = module.called(instruction, "to_apply")
                return self._follow(called, operands, fusion)
            case "while":
                condition, body = module.called(instruction, "condition", "body")
                self._follow(condition, operands)
                return self._follow(body, operands)
            case "conditional":
                branches = zip(module.called(instruction, *BRANCHES), operands[1:], strict=True)
                by_branch = [self._follow(branch, [operand]) for branch, operand in branches]
                return {path: form for path, form in by_branch[0].items() if all(path in one for one in by_branch)}
            case "fusion":
                (fused,) = module.called(instruction, "calls")
                results = self._follow(fused, operands, fusion or instruction)
                if fusion:
                    return results
                if any(form != _Form.UPDATED for form in results.values()):
                    self._found.append(Finding.of(Fault.POOL, instruction))
                return dict.fromkeys(results, _Form.POOL)
            case "custom-call" if KERNEL.match(instruction.attribute("custom_call_target")):
                return {path: _Form.POOL for path, number in instruction.aliases().items() if operands[number]}
            case "custom-call" if instruction.attribute("custom_call_target").startswith("xla.sdy."):
                return _in_tuple(operands) if instruction.type.startswith("(") else first  # It only says how to shard.

        sources = [computation.instructions[name] for name in itertools.compress(instruction.operands, operands)]
        is_as_large = math.prod(instruction.shape) >= min(math.prod(source.shape) for source in sources)
        moves_blocks = instruction.opcode == "transpose" and instruction.numbers("dimensions")[0] != 0
        if fusion and not moves_blocks and (is_as_large or instruction.opcode == "slice"):
            return {(): _Form.COMPUTED}
        self._found.append(Finding.of(Fault.POOL, fusion or instruction))
        return {(): _Form.POOL} if is_as_large and not instruction.type.startswith("(") else {}


def _in_tuple(elements: list[_Forms]) -> _Forms:
    return {(index, *path): form for index, forms in enumerate(elements) for path, form in forms.items()}


def _touches_part(instruction: Instruction, computation: Computation) -> bool:
    """Whether each piece that is read or written leaves out some of the blocks, which are the first dimension."""
    shapes = [computation.instructions[name].shape for name in instruction.operands]
    pairs = zip(_piece_shape(instruction, shapes), shapes[0], strict=True)
    return next((size < whole for size, whole in pairs if whole > 1), True)


def _piece_shape(instruction: Instruction, operand_shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """What one index reads or writes, with as many dimensions as the array."""
    match instruction.opcode:
        case "gather":
            return instruction.numbers("slice_sizes")
        case "dynamic-slice":
            return instruction.shape
        case "dynamic-update-slice":
            return operand_shapes[1]
    array, _, updates = operand_shapes  # of a scatter
    window = (updates[axis] for axis in instruction.numbers("update_window_dims"))
    dropped = instruction.numbers("inserted_window_dims") + instruction.numbers("input_batching_dims")
    return tuple(1 if axis in dropped else next(window) for axis in range(len(array)))


def _waits(module: Module, platform: str) -> Iterator[Finding]:
    """A TPU runs loops and branches itself. For a GPU the host does, so it must fetch whatever decides them."""
    for computation in module.computations.values():
        for instruction in computation.instructions.values():
            if _involves_host(instruction):
                yield Finding.of(Fault.HOST, instruction)
            elif platform != "gpu":
                continue
            elif instruction.opcode == "conditional":
                yield Finding.of(Fault.BRANCH, instruction)
            elif instruction.opcode == "while" and not _has_fixed_count(instruction, computation, module):
                yield Finding.of(Fault.LOOP, instruction)


def _involves_host(instruction: Instruction) -> bool:
    return (
        instruction.opcode in HOST_OPCODES
        or HOST_MEMORY in instruction.type
        or bool(HOST_CALL.search(instruction.attribute("custom_call_target")))
        or instruction.attribute("is_host_transfer") == "true"
    )


def _has_fixed_count(loop: Instruction, computation: Computation, module: Module) -> bool:
    """XLA notes it while compiling, for a counter that goes from a constant to a constant in constant steps."""
    if module.is_compiled:
        return "known_trip_count" in loop.attributes

    def operands(within: Computation, instruction: Instruction) -> list[Instruction]:
        return [within.instructions[name] for name in instruction.operands]

    def counter(within: Computation, instruction: Instruction, opcode: str) -> tuple[int, ...]:
        """The place in the loop's state of what this instruction combines with a constant, if it does."""
        if instruction.opcode != opcode:
            return ()
        variable, other = operands(within, instruction)
        return variable.numbers("index") if other.opcode == "constant" else ()

    condition, body = module.called(loop, "condition", "body")
    (start,) = operands(computation, loop)
    place = counter(condition, condition.root, "compare")
    if not place or counter(body, operands(body, body.root)[place[0]], "add") != place:
        return False
    return start.opcode == "tuple" and operands(computation, start)[place[0]].opcode == "constant"
