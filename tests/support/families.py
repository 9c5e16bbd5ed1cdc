"""Which families are checked in which layouts. `python -m support.families`, in `tests/`, prints the docs' table."""

import json

from podserve.config.families import FAMILIES, describe
from podserve.config.mixers import LatentSpec
from support import CHECKPOINTS, DATA
from support.layouts import family_matrix

SPECS = {name: describe(json.loads((DATA / name / "config.json").read_text())) for name in CHECKPOINTS}


def _caches(spec):
    latent = any(isinstance(mixer, LatentSpec) for mixer in spec.mixers())
    return "latent" if latent else ", ".join(spec.caches)


def table():
    rows = ["| `model_type` | Models | Caches tested | Layouts tested |", "|---|---|---|---|"]
    for model_type, family in FAMILIES.items():
        tested = [
            (name, layout) for name, layout in family_matrix() if FAMILIES[SPECS[name].model_type].read is family.read
        ]
        caches, layouts = _caches(SPECS[tested[0][0]]), dict.fromkeys(layout for _, layout in tested)
        rows.append(f"| `{model_type}` | {family.models} | {caches} | {', '.join(layouts)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
