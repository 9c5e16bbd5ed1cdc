"""Makes an engine cheaper to start, for tests that are not about the size of a step."""

import contextlib
from unittest import mock

from podserve.config import sizes as sizing


@contextlib.contextmanager
def one_bucket():
    """An engine that starts within this, in this process, compiles each program only for its largest step."""
    with mock.patch.object(sizing, "_buckets", lambda largest, platform: (largest,)):
        yield
