"""A fleet with a prefill engine, under load and faults. `python -m support.chaos` is the long form."""

from signal import SIGKILL, SIGSTOP

import pytest

from support.chaos import Chaos, Fault, start_fleet
from support.clusters import timeouts

pytestmark = pytest.mark.cluster

# In the order of the defaults: a KV transfer times out before the frozen sender's engine notices.
TIMEOUTS = timeouts(kv_transfer=4, ping=5, engine_restart=0.5)
FAULTS = [
    Fault(SIGKILL, "decode", stage=1, in_transfer=False),
    Fault(SIGSTOP, "prefill", stage=0, in_transfer=True),
    Fault(SIGKILL, "decode", stage=None, in_transfer=True),
    Fault(SIGSTOP, "decode", stage=0, in_transfer=False),
]


def test_under_faults_every_completion_equals_an_undisturbed_one(small, tmp_path):
    with start_fleet(tmp_path, small["compile_cache_dir"], TIMEOUTS) as server:
        server.wait_for("curl")
        Chaos(server, seed=0).run(FAULTS)
        assert server.resumed()
