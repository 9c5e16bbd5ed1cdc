"""Which folder may import which, and how large a folder may be."""

import ast
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

from support import ROOT

SHARED = {"common", "protos", "config"}
BELOW_CLUSTER = {"api", "scheduler", "worker", "kernels"} | SHARED
MAY_IMPORT = {
    "cli": BELOW_CLUSTER | {"bench", "cluster"},
    "bench": BELOW_CLUSTER | {"cluster", "jax", "torch"},
    "cluster": BELOW_CLUSTER | {"ray"},
    "api": SHARED,
    "scheduler": SHARED,
    "worker": SHARED | {"kernels", "jax", "flax"},
    "kernels": {"config", "jax"},
    "common": {"protos", "config"},
    "protos": {"config"},
    "config": set(),
    "deploy": set(),
}
WATCHED = {*MAY_IMPORT, "jax", "flax", "ray", "torch"}
SOURCES = [path.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]


def imports(path):
    """The top folder of each of our modules that a file imports, and the name of each other package."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for module in modules:
            yield module.removeprefix("podserve.").partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    paths = [path for path in SOURCES if path.parts[0] == folder]
    assert paths
    for path in paths:
        assert set(imports(path)) & WATCHED <= MAY_IMPORT[folder] | {folder}, path


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(("podserve", *path.parts[:-1])) for path in SOURCES}


def test_no_folder_has_more_than_15_source_files():
    written = [path for path in SOURCES if path.stem != "__init__" and "_pb2" not in path.stem]
    counts = Counter(path.parent for path in written)
    assert not {folder: count for folder, count in counts.items() if count > 15}


def test_kernels_does_not_shadow_the_package_of_that_name():
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize(
    "code",
    [
        "import podserve.cli.main as cli; cli.make_parser()",
        "import podserve.api.app, podserve.cluster.serve.deployments",
    ],
    ids=["commands", "head"],
)
def test_jax_is_not_imported_before_it_is_needed(code):
    """Its environment must be set first, and it would slow every command and every garbage collection."""
    subprocess.run([sys.executable, "-P", "-c", f"{code}; import sys; sys.exit('jax' in sys.modules)"], check=True)
