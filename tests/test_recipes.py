"""The generator of test checkpoints needs torch, but its table does not."""

import subprocess
import sys

from support import DATA, ROOT

LIST_RECIPES = "from scripts.checkpoints.recipes import RECIPES; print(*RECIPES)"


def test_every_committed_file_has_a_recipe():
    names = subprocess.check_output([sys.executable, "-c", LIST_RECIPES], cwd=ROOT, text=True).split()
    made = {DATA / name for name in names}
    files = [path for path in DATA.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if made.isdisjoint([path, *path.parents])]
