"""Make the small random checkpoints in tests/data/checkpoints, and what transformers computes with them.

Run it in the repository's root, in an environment that has scripts/checkpoints/requirements.txt. It fails if removing
a feature would move the log-probabilities too little for a test to notice, or if rounding could change an output.
"""

import argparse
import fnmatch
import importlib
import shutil
import tempfile
from pathlib import Path

import torch

from scripts.checkpoints.kinds import COMMITTED
from scripts.checkpoints.recipes import RECIPES


def make(name: str, root: Path) -> None:
    """What is there already is replaced only once the new one has passed its checks."""
    recipe, target = RECIPES[name], root / name
    # Imported only now, since most kinds need only torch and transformers.
    maker = importlib.import_module(f"scripts.checkpoints.{recipe.maker}")
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch) / target.name
        maker.make(recipe, made)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            shutil.rmtree(target)
        shutil.move(made, target)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.checkpoints", description=__doc__)
    parser.add_argument("names", nargs="+", help=f"Patterns such as 'quantized/*', or any of: {', '.join(RECIPES)}.")
    parser.add_argument(
        "--folder", type=Path, default=COMMITTED, help="Write here, to compare with the committed ones."
    )
    arguments = parser.parse_args()
    for pattern in arguments.names:
        if not fnmatch.filter(RECIPES, pattern):
            parser.error(f"no recipe matches {pattern}")

    torch.set_grad_enabled(False)
    for name in RECIPES:  # In the table's order, so that a base comes before what is made from it.
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.names):
            print(name, flush=True)
            make(name, arguments.folder)


if __name__ == "__main__":
    main()
