"""How a naming says where a model's parameters are in a checkpoint.

A key is the path of a module, or of one parameter. Its value names the checkpoint's modules, or tensors, that are
stacked to make it. One name for several parts means that the checkpoint has them stacked already. `*` stands for
a layer's number, and `#` for an expert's. Without `#`, a tensor holds all the experts.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

WRAPPERS = re.compile(
    r"^((language_model\.model|model\.language_model|model\.text_model|backbone)\.|(?=(embed_tokens|layers|norm)\.))"
)
TOWERS = re.compile(r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
CACHE_SCALES = re.compile(
    r"\.(?:([kv])_proj\.(?:output|[kv])|(k)v|attn\.([kv]))_scale$"
)  # as other producers spell them
COMPANIONS = re.compile(r"\.(weight_(scale|scale_inv|packed|shape|zero_point)|(input|output)_(scale|zero_point))$")


class Stored(NamedTuple):
    names: tuple[str, ...]
    transposed: bool = False  # It is stored as inputs by outputs.
    alternating: bool = False  # and the parts take turns, an output each


Names = Mapping[str, str | list[str] | Stored]


class Naming(NamedTuple):
    names: Names
    skipped: tuple[str, ...] = ()  # Tensors that a checkpoint may hold and the model need not use.

    def extended(self, names: Names, *skipped: str) -> "Naming":
        return Naming({**self.names, **names}, self.skipped + skipped)

    def find(self, path: str) -> Stored:
        """The tensors of a parameter such as `layers.3.mixer.qkv.weight`."""
        layer = path.split(".")[1] if path.startswith("layers.") else ""
        key = path.replace(layer, "*", 1) if layer else path
        module, _, leaf = key.rpartition(".")
        entry, suffix = (stored(self.names[key]), "") if key in self.names else (stored(self.names[module]), f".{leaf}")
        return entry._replace(names=tuple(name.replace("*", layer) + suffix for name in entry.names))


def stored(entry: str | list[str] | Stored) -> Stored:
    return entry if isinstance(entry, Stored) else Stored((entry,) if isinstance(entry, str) else tuple(entry))


def under(path: str, prefix: str, names: Names) -> dict[str, Stored]:
    """The names of the module at `path`, which the checkpoint calls `prefix`."""
    entries = {key: stored(entry) for key, entry in names.items()}
    return {
        f"{path}.{key}": entry._replace(names=tuple(f"{prefix}.{name}" for name in entry.names))
        for key, entry in entries.items()
    }


def in_layers(*groups: Names) -> dict[str, Stored]:
    return under("layers.*", "model.layers.*", {key: entry for names in groups for key, entry in names.items()})


def plain_name(tensor: str) -> str:
    """What a tensor would be called in a checkpoint of the text model alone, under the usual prefix."""
    tensor = TOWERS.sub("vision_model.", tensor).replace("model.multi_modal_projector.", "multi_modal_projector.")
    return CACHE_SCALES.sub(r".\1\2\3_scale", WRAPPERS.sub("model.", tensor).removeprefix("language_model."))


def owner(tensor: str) -> str:
    """The weight that a tensor of a quantized checkpoint belongs to. Any other tensor is its own."""
    return COMPANIONS.sub(".weight", tensor).removesuffix("_blocks").removesuffix("_scales")
