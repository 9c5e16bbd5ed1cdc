"""The table of recipes: what each folder or file in `tests/data/checkpoints` is. `kinds.py` explains their fields."""

from scripts.checkpoints.kinds import Recipe
from scripts.checkpoints.recipes import dense, features, hybrid, moe, quantized

RECIPES: dict[str, Recipe] = dense.RECIPES | moe.RECIPES | hybrid.RECIPES | quantized.RECIPES | features.RECIPES
