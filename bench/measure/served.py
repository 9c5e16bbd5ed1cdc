"""What the measurements on `podserve serve` share."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence

import httpx
import psutil
import tenacity


@contextlib.contextmanager
def server_process(model: str, port: int, flags: Sequence[str]) -> Iterator[psutil.Popen]:
    """The command, once it is healthy on this port of 127.0.0.1."""
    command = [sys.executable, "-m", "podserve.cli", "serve", model, "--port", str(port), *flags]
    with psutil.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            _wait_until_healthy(process, port)
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


@tenacity.retry(retry=tenacity.retry_if_exception_type(httpx.HTTPError), wait=tenacity.wait_fixed(1))
def _wait_until_healthy(process: psutil.Popen, port: int) -> None:
    if process.poll() is not None:
        sys.exit("The server did not start.")
    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
