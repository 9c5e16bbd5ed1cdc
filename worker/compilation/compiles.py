"""Counts JAX's compilations, from the events that it reports."""

import threading
from collections import Counter
from typing import Any

import jax

from podserve.kernels.jax_compat import CACHE_HIT, COMPILE_REQUESTED


class _ThreadCounts(threading.local):
    def __init__(self) -> None:
        self.events = Counter[str]()


_process_events = Counter[str]()
_process_lock = threading.Lock()
_thread = _ThreadCounts()


def _count(event: str, *_: Any, **__: Any) -> None:
    with _process_lock:
        _process_events[event] += 1
    _thread.events[event] += 1


def in_this_thread() -> int:
    """The compilations, with those that the compile cache served. Engines in one process have threads of their own."""
    return _thread.events[COMPILE_REQUESTED]


def cache_hits_in_this_thread() -> int:
    return _thread.events[CACHE_HIT]


def cache_misses() -> int:
    """The misses in the whole process."""
    return _process_events[COMPILE_REQUESTED] - _process_events[CACHE_HIT]


jax.monitoring.register_event_duration_secs_listener(_count)
