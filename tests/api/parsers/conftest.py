import functools

import pytest

from support.api.formats import Model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return functools.cache(lambda family, special=True: Model(tmp_path_factory.mktemp("tools"), family, special))
