import pytest

from podserve.common.routing import Load, choose

EMPTY = Load(cached=0, queued=0, context=0, free=10_000)


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        pytest.param({}, {"cached": 800}, id="the prefix"),
        pytest.param({"queued": 100}, {}, id="less queued work"),
        pytest.param({"context": 3000}, {"context": 2000}, id="less to decode"),
        pytest.param({"free": 999}, {"context": 50_000}, id="room"),
        pytest.param({"free": 100}, {"free": 900}, id="the nearest to having room"),
        pytest.param({}, {"cached": 800, "queued": 500}, id="a short queue for the prefix"),
        pytest.param({"cached": 800, "queued": 900}, {}, id="no queue that is longer than the prefix"),
        pytest.param({"cached": 800, "context": 20_000}, {}, id="no crowd for the prefix"),
        pytest.param({}, {"cached": 800, "free": 0}, id="waiting for room for the prefix"),
        pytest.param({"cached": 800, "free": 0}, {"cached": 800, "queued": 500}, id="no waiting for a common prefix"),
    ],
)
def test_a_request_prefers(worse, better):
    loads = [EMPTY._replace(**worse), EMPTY._replace(**better)]
    assert (choose(loads, tokens=1000), choose(loads[::-1], tokens=1000)) == (1, 0)
