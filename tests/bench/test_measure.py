"""The single measurements take minutes, so only their imports and their flags are checked here."""

import importlib
import pkgutil

import pytest

from podserve.bench import measure

SHARED = {"costly_requests", "offline"}
NEED_TORCH = {"transformers_accuracy", "transformers_speed"}
NAMES = sorted({module.name for module in pkgutil.iter_modules(measure.__path__)} - SHARED - NEED_TORCH)


@pytest.mark.parametrize("name", NAMES)
def test_a_measurement_explains_itself(name, monkeypatch, capsys):
    module = importlib.import_module(f"{measure.__name__}.{name}")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        module.main()
    assert " ".join(module.__doc__.split()[:4]) in " ".join(capsys.readouterr().out.split())
