import pytest

from support import copy_checkpoint, edit_json, eventually
from support.api.scripted import ScriptedExecutor
from support.servers import ThreadServer


@pytest.fixture(scope="session")
def _scripted(tmp_path_factory):
    folder = copy_checkpoint("llama", tmp_path_factory.mktemp("scripted"))
    edit_json(folder / "generation_config.json", eos_token_id=[4])
    with ThreadServer(folder, ScriptedExecutor(), max_queued_requests=3) as server:
        yield server


@pytest.fixture
def scripted(_scripted):
    """The real API server, gRPC link and engine, over workers that produce the tokens that a test names."""
    _scripted.executor.script = [100]
    yield _scripted
    _scripted.executor.allowed = None
    eventually(_scripted.idle)


@pytest.fixture(scope="session")
def real(checkpoints, small):
    """The same over a real worker. Its cache holds 136 tokens, fewer than its context."""
    with ThreadServer(checkpoints["llama"], max_model_len=200, **small) as server:
        yield server
