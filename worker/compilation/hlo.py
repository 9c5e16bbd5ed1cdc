"""Reads the text of an HLO module, from before or after XLA's passes. JAX offers no other public view of one."""

import re
from typing import NamedTuple

Path = tuple[int, ...]  # of an array within nested tuples

_INSTRUCTION = re.compile(r"^ +(ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_HEADER = re.compile(r"^(ENTRY )?%?([^\s(]+) .*\{$")
_COMMENT = re.compile(r"/\*.*?\*/")


class Instruction(NamedTuple):
    name: str
    type: str  # such as "f32[8,128]{1,0}", or a tuple of those
    opcode: str
    operands: list[str]  # names, or else a parameter's number or a constant's value
    attributes: str

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first array, if it is a tuple."""
        found = re.search(r"\[([\d,]*)\]", self.type)
        return _numbers(found[1]) if found else ()

    @property
    def source(self) -> str:
        """The scopes and the JAX operation that it came from, if it did."""
        return self.attribute("op_name")

    def attribute(self, key: str) -> str:
        """Without its quotes or braces. It is empty if there is none."""
        found = re.search(rf'\b{key}=("[^"]*"|\{{[^{{}}]*\}}|[^\s,]+)', self.attributes)
        return found[1].strip('"{}').replace("%", "") if found else ""

    def numbers(self, key: str) -> tuple[int, ...]:
        return _numbers(self.attribute(key))

    def aliases(self) -> dict[Path, int]:
        """For a custom call: the operand that each of these outputs overwrites."""
        return _aliases(self.attributes, "output_to_operand_aliasing")


class Computation(NamedTuple):
    instructions: dict[str, Instruction]  # Each follows its operands.
    root: Instruction


class Module:
    def __init__(self, text: str) -> None:
        if "\nENTRY " not in text:
            raise ValueError(f"This is not the text of an HLO module: {text[:100]!r}")
        header, *lines = text.splitlines()
        self.is_compiled = "is_scheduled=true" in header
        self.aliases = _aliases(header, "input_output_alias")  # the parameter that each of these outputs overwrites
        self.computations: dict[str, Computation] = {}
        instructions: dict[str, Instruction] = {}
        for line in lines:
            if found := _HEADER.match(line):
                is_entry, computation_name = found.groups()
                instructions = {}
            elif found := _INSTRUCTION.match(line):
                is_root, name, type_, opcode, operands, attributes = found.groups(default="")
                names = re.findall(r"[^\s,%]+", _COMMENT.sub("", operands))
                instructions[name] = Instruction(name, type_, opcode, names, attributes)
                if is_root:
                    self.computations[computation_name] = Computation(instructions, instructions[name])
                    if is_entry:
                        self.entry = self.computations[computation_name]
            elif line.startswith(" "):  # To skip an instruction could hide a fault.
                raise ValueError(f"Cannot read this line of HLO. Has a new JAX changed the format?\n{line[:300]}")

    def called(self, instruction: Instruction, *keys: str) -> list[Computation]:
        """Those that these attributes name."""
        names = [name for key in keys for name in instruction.attribute(key).replace(",", " ").split()]
        return [self.computations[name] for name in names]


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _aliases(text: str, key: str) -> dict[Path, int]:
    listed = re.search(rf"{key}=\{{(.*?\) ?)\}}", text)
    pairs = re.findall(r"\{([\d,]*)\}: \((\d+),", listed[1] if listed else "")
    return {_numbers(path): int(number) for path, number in pairs}
