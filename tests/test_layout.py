"""Which folder may import which."""

import ast

import pytest

from support import ROOT

BELOW_CLUSTER = {"api", "scheduler", "worker", "kernels", "protos", "config"}
MAY_IMPORT = {
    "cli": BELOW_CLUSTER | {"bench", "cluster"},
    "bench": BELOW_CLUSTER | {"cluster", "jax"},
    "cluster": BELOW_CLUSTER | {"ray"},
    "api": {"protos", "config"},
    "scheduler": {"protos", "config"},
    "worker": {"kernels", "protos", "config", "jax", "flax"},
    "kernels": {"jax"},
    "protos": {"config"},
    "config": set(),
}
WATCHED = {*MAY_IMPORT, "podserve", "jax", "flax", "ray", "torch"}


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield (*base, *(node.module or node.names[0].name).split("."))[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imports(path)) & WATCHED <= MAY_IMPORT[folder] | {folder}, path


def test_kernels_does_not_shadow_the_package_of_that_name():
    assert not (ROOT / "kernels" / "__init__.py").exists()
