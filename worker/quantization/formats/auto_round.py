"""Intel's AutoRound, which has a config of its own, and packs its tensors as GPTQ or as AWQ does."""

import re
from collections.abc import Mapping
from typing import Any

from podserve.config.quantization import Scheme
from podserve.worker.quantization.formats.awq import AwqFormat
from podserve.worker.quantization.formats.base import CheckpointFormat, ConfigGroup, UnsupportedFormatError
from podserve.worker.quantization.formats.gptq import GptqFormat, read_scheme

# By `packing_format`. They differ in whether a zero point is stored less one.
GPTQ_VERSIONS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
}
AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
REGEX_SIGNS = re.compile(r"[*+?^$()\[\]{}|\\]")


class AutoRoundFormat(CheckpointFormat):
    """`extra_config` has other settings for some modules, by their names or by regular expressions."""

    method = "auto-round"

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        usual = ConfigGroup(self._read_scheme(config))
        names: dict[Scheme, list[str]] = {}  # There may be one for each expert, so they share a group.
        by_expression = []
        for key, changes in (config.get("extra_config") or {}).items():
            if _is_unquantized(changes):
                continue
            scheme = self._read_scheme({**config, **changes})
            if REGEX_SIGNS.search(key):
                by_expression.append(ConfigGroup(scheme, targets=(_as_entry(key),)))
            else:
                names.setdefault(scheme, []).append(key)
        by_name = [ConfigGroup(scheme, targets=tuple(own)) for scheme, own in names.items()]
        return [*by_name, *by_expression, usual]

    def read_ignored(self, config: Mapping[str, Any]) -> list[str]:
        others = config.get("extra_config") or {}
        return [_as_entry(key) for key, changes in others.items() if _is_unquantized(changes)]

    def _read_scheme(self, config: Mapping[str, Any]) -> Scheme:
        if not (config.get("data_type") or "int").startswith("int"):
            raise UnsupportedFormatError(f"auto-round of the type {config['data_type']}")
        if (config.get("act_bits") or 16) < 16:
            raise UnsupportedFormatError("auto-round with quantized activations")
        if config.get("rotation_config") or config.get("spinquant_config"):
            raise UnsupportedFormatError("auto-round with rotations")
        if isinstance(self, AwqFormat) and config["bits"] != 4:
            raise UnsupportedFormatError(f"auto-round of {config['bits']} bits in AWQ's packing")
        return read_scheme(config, self.method)


class AutoRoundGptqFormat(AutoRoundFormat, GptqFormat):
    pass


class AutoRoundAwqFormat(AutoRoundFormat, AwqFormat):
    pass


def auto_round_format(config: Mapping[str, Any], model_dtype: str) -> AutoRoundFormat:
    packing = config.get("packing_format") or "auto_round:auto_gptq"
    if packing in AWQ_PACKINGS:
        return AutoRoundAwqFormat(config, model_dtype)
    if packing not in GPTQ_VERSIONS:
        raise UnsupportedFormatError(f"auto-round in the packing {packing}")
    return AutoRoundGptqFormat({**config, "checkpoint_format": GPTQ_VERSIONS[packing]}, model_dtype)


def _is_unquantized(changes: Mapping[str, Any]) -> bool:
    return bool(changes.get("bits", 0) >= 16)


def _as_entry(key: str) -> str:
    """For `ModuleNames`. An expression may match anywhere in a name."""
    return f"re:.*(?:{key})" if REGEX_SIGNS.search(key) else key
