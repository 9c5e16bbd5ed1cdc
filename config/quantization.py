"""Quantization schemes, and what `--quantization` takes: the name of a preset, or Qwix's rules."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from podserve.config.errors import SetupError, suggest
from podserve.config.files import read_yaml

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
BITS = {"int8": 8, FP8: 8, "int4": 4, FP4: 4, "bfloat16": 16, "float16": 16, "float32": 32}
SHORT_NAMES = {FP8: "fp8", FP4: "fp4"}
LONG_NAMES = {short: long for long, short in SHORT_NAMES.items()}


@dataclass(frozen=True)
class Scheme:
    weights: str
    activations: str | None = None
    group_size: int | None = None  # Each output has a scale for every so many inputs, or else one for all.
    scales: str = "float32"
    # Only checkpoints have these.
    asymmetric: bool = False  # Each scale has a zero point.
    act_order: bool = False  # A group's inputs lie anywhere in the row.

    @property
    def has_global_scale(self) -> bool:
        """FP8 scales have little range, so NVFP4 multiplies them by a float32 for each tensor."""
        return self.scales == FP8

    def has_codes_of(self, other: "Scheme") -> bool:
        """Whether the other's codes and scales can be taken as they are."""
        same_but_for_types = replace(other, activations=self.activations, scales=self.scales) == self
        return same_but_for_types and other.has_global_scale == self.has_global_scale

    def __str__(self) -> str:
        name = "nvfp4" if self.has_global_scale else SHORT_NAMES.get(self.weights, self.weights)
        text = f"asymmetric {name} weights" if self.asymmetric else f"{name} weights"
        if self.group_size:
            text += f" in {'act-order ' if self.act_order else ''}groups of {self.group_size}"
        if self.activations:
            text += f" and {SHORT_NAMES.get(self.activations, self.activations)} activations"
        return text


PRESETS = {
    "fp8": Scheme(FP8, FP8),
    "w8a8-int8": Scheme("int8", "int8"),
    "int8": Scheme("int8"),
    "w8a16-fp8": Scheme(FP8),
    "int4": Scheme("int4", group_size=128, scales="bfloat16"),
    "fp4": Scheme(FP4, group_size=32, scales="bfloat16"),
    "deepseek-mixed": Scheme(FP8, FP8, scales="bfloat16"),
    "none": None,
}
MIXED_EXPERTS = Scheme(FP4, FP8, 256, "bfloat16")  # what deepseek-mixed gives the routed and the shared experts
NVFP4 = Scheme(FP4, group_size=16, scales=FP8)
MXFP4 = Scheme(FP4, group_size=32, scales="bfloat16")  # which holds its powers of two exactly
# vLLM takes these names too. Here each only confirms that the checkpoint has one of these as its `quant_method`.
METHODS = {
    "auto-round": ("auto-round",),
    "inc": ("auto-round",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "auto_awq": ("awq",),
    "compressed-tensors": ("compressed-tensors",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "auto_gptq": ("gptq",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "moe_wna16": ("awq", "gptq"),
    "mxfp4": ("mxfp4",),
}

_long_name = BeforeValidator(lambda name: LONG_NAMES.get(name, name) if isinstance(name, str) else name)


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    module_path: str = ".*"
    weight_qtype: Annotated[Literal["int8", "float8_e4m3fn", "int4", "float4_e2m1fn"] | None, _long_name] = None
    act_qtype: Annotated[Literal["int8", "float8_e4m3fn"] | None, _long_name] = None
    tile_size: int | None = Field(None, ge=2)  # Qwix's word for the size of a group
    scale_dtype: Literal["float32", "bfloat16"] = "float32"

    @property
    def scheme(self) -> Scheme | None:
        if not self.weight_qtype:
            return None
        return Scheme(self.weight_qtype, self.act_qtype, self.tile_size, self.scale_dtype)

    def matches(self, module: str) -> bool:
        """Qwix writes paths with slashes, and checkpoints with dots."""
        return any(re.fullmatch(self.module_path, path) for path in (module, module.replace(".", "/")))


QuantizationChoice = str | tuple[Rule, ...] | None


def read_choice(choice: Any) -> QuantizationChoice:
    """A file is read at once, and its rules travel with the settings: the hosts may not have it."""
    if choice is None or choice in (*PRESETS, *METHODS):
        return choice
    if not isinstance(choice, str | Path):
        return _parse(choice)
    if not re.search(r"[./]", str(choice)) and not Path(str(choice)[:255]).is_file():
        hint = suggest(str(choice), [*PRESETS, *METHODS])
        raise SetupError(f"{choice} is not supported.{hint} Give {', '.join(PRESETS)}, or a YAML file of rules")
    return _parse(read_yaml(choice))


def _parse(content: Any) -> tuple[Rule, ...]:
    """A list, alone or under `rules`. tpu-inference's files have that under `qwix`, beside a `scale_dtype` for all."""
    shared = {}
    if isinstance(content, dict):
        content = content.get("qwix", content)
    if isinstance(content, dict):
        if unknown := content.keys() - {"rules", "scale_dtype", "use_abstract_model"}:
            raise SetupError(f"{min(map(str, unknown))} is not known here. List the rules under `rules`")
        if "scale_dtype" in content:
            shared["scale_dtype"] = content["scale_dtype"]
        content = content.get("rules")
    if not (content and isinstance(content, list | tuple)):
        raise SetupError("Give a list of rules, such as [{module_path: '.*', weight_qtype: int8}]")
    return tuple(_parse_rule(number, rule, shared) for number, rule in enumerate(content, 1))


def _parse_rule(number: int, fields: Any, shared: dict[str, Any]) -> Rule:
    try:
        rule = Rule.model_validate(shared | fields if isinstance(fields, dict) else fields)
        re.compile(rule.module_path)
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f", {key}" for key in problem["loc"][:1])
        unknown = f"not known. A rule has {', '.join(Rule.model_fields)}"
        raise SetupError(f"rule {number}{key}: {unknown if 'extra' in problem['type'] else problem['msg']}") from None
    except (re.error, OverflowError, RecursionError) as error:
        raise SetupError(f"rule {number}, module_path: it is no regular expression ({error})") from None
    if (rule.act_qtype or rule.tile_size) and not rule.weight_qtype:
        raise SetupError(f"rule {number} has an act_qtype or a tile_size, which needs a weight_qtype")
    return rule
