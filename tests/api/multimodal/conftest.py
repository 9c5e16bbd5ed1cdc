import contextlib
import shutil

import pytest

from support import FEATURES
from support.api.images import IDEFICS, PROCESSORS, SeeingExecutor
from support.servers import ThreadServer


@pytest.fixture(scope="session")
def servers():
    settings = {"enable_prefix_caching": False, "allowed_media_domains": ["127.0.0.1"]}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(ThreadServer(FEATURES / name, SeeingExecutor(name), **settings))
            for name in PROCESSORS
        }


@pytest.fixture
def server(servers):
    return servers[IDEFICS]


@pytest.fixture
def copied(tmp_path):
    return lambda name: shutil.copytree(FEATURES / name, tmp_path / name)
