"""Counts JAX's compilations."""

import threading
from collections import Counter
from typing import Any

import jax

REQUESTED = "/jax/core/compile/backend_compile_duration"
FOUND = "/jax/compilation_cache/cache_retrieval_time_sec"


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.events = Counter[str]()


_lock, _process, _thread = threading.Lock(), Counter[str](), _OfThread()


def _observe(event: str, *_: Any, **__: Any) -> None:
    with _lock:
        _process[event] += 1
    _thread.events[event] += 1


def in_this_thread() -> int:
    """Those that the compile cache served included. It is by thread, so that engines in one process stay apart."""
    return _thread.events[REQUESTED]


def found_in_this_thread() -> int:
    return _thread.events[FOUND]


def cache_misses() -> int:
    """In the whole process."""
    return _process[REQUESTED] - _process[FOUND]


jax.monitoring.register_event_duration_secs_listener(_observe)
