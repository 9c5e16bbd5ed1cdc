"""`podserve profile`."""

import argparse
import io
import time
import zipfile
from pathlib import Path
from typing import Any

from podserve.cli.client import add_url, request
from podserve.cli.progress import console
from podserve.config.errors import SetupError
from podserve.config.limits import MAX_TRACE_SECONDS

COLLECT_SECONDS = 600


def register(commands: Any) -> None:
    summary = "Take a JAX trace from every worker of a running server."
    parser = commands.add_parser("profile", help=summary, description=summary)
    add_url(parser)
    parser.add_argument("--seconds", type=float, default=2, metavar="N", help=f"Up to {MAX_TRACE_SECONDS}. Default: 2.")
    parser.add_argument("--output", required=True, metavar="DIR", help="Each trace gets a new folder in this one.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.seconds <= MAX_TRACE_SECONDS:
        raise SetupError(f"--seconds must be above 0 and at most {MAX_TRACE_SECONDS}.")
    runs = Path(arguments.output, "plugins", "profile")  # where XProf and TensorBoard look
    try:
        runs.mkdir(parents=True, exist_ok=True)
        with (
            request(arguments.url, "/profile", {"seconds": arguments.seconds}, COLLECT_SECONDS) as reply,
            zipfile.ZipFile(io.BytesIO(reply.read())) as archive,
        ):
            folder = runs / time.strftime("%Y_%m_%d_%H_%M_%S")
            archive.extractall(folder)
    except OSError as error:
        raise SetupError(f"Cannot write to {arguments.output}: {error.strerror}.") from None
    print(*sorted(folder.iterdir()), sep="\n")
    console.print(f"View them with `xprof {arguments.output}`, or open a .json.gz in Perfetto.")
    return 0
