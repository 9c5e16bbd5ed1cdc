"""Settles, once for all the replicas of a Serve file's application, which commit each hub name means.

Serve keeps a built application, also across a restart of its controller, and makes every later replica from it.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray import serve

from podserve.cluster.ray_compat import running_deployments
from podserve.cluster.serve.replicas import Build, ask_all
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.settings import Settings

REPLY_SECONDS = 60  # A busy replica that did not reply in time would let a newer commit in.


def pin_commits(settings: Settings) -> Settings:
    if not _names_the_hub(settings):
        return settings
    # When a failed upgrade is rolled back, Serve builds the old arguments again, and keeps the old replicas.
    for build in _running_builds():
        if isinstance(build, Build) and build.given == settings:  # Another application may use these names too.
            return build.pinned
    return Checkpoint(settings).pinned


def _names_the_hub(settings: Settings) -> bool:
    """Otherwise nothing is opened here, since the node that builds the application need not have the folders."""
    sources = [settings.model, *settings.adapters.values()]
    if settings.speculative_config and settings.speculative_config.model:
        sources.append(settings.speculative_config.model)
    return any(map(_is_hub_name, sources))


def _is_hub_name(source: str) -> bool:
    return "://" not in source and not source.startswith(("/", "~", ".")) and not Path(source).exists()


def _running_builds() -> list[Build]:
    if not ray.is_initialized():
        return []
    running = running_deployments()
    handles = [serve.get_deployment_handle(name, app) for name, app in running if name in ("Api", "Engine", "Prefill")]
    with ThreadPoolExecutor(1) as thread:  # Our caller may have an event loop of its own.
        return thread.submit(asyncio.run, ask_all(handles, "build", REPLY_SECONDS)).result()
