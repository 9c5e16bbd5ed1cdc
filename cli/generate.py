"""`podserve generate`."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from podserve.api.http.json_parser import parse_json
from podserve.cli.batch import answer_file
from podserve.cli.options import add_settings, read_settings
from podserve.cli.progress import Phases
from podserve.config.errors import SetupError
from podserve.config.settings import Settings, flag

if TYPE_CHECKING:
    from podserve.cluster.offline.engine import LocalEngine

SAMPLING_FLAGS = {"max_tokens": int, "temperature": float, "top_p": float, "top_k": int}


def register(commands: Any) -> None:
    summary = "Generate text in this process, with no server."
    parser = commands.add_parser("generate", help=summary, description=summary)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="Print the continuation of this text.")
    source.add_argument(
        "--input",
        metavar="IN.jsonl",
        help="A file or URL with a request's body, or an OpenAI batch line, on each line.",
    )
    parser.add_argument("--output", metavar="OUT.jsonl", help="For the results. The same command resumes it.")
    parser.add_argument("--chat", action="store_true", help="Send --prompt as a user's message.")
    for name, kind in SAMPLING_FLAGS.items():
        parser.add_argument(flag(name), type=kind, metavar="N", help=f"The default of a request's {name}.")
    parser.set_defaults(run=run, max_tokens=256)
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    defaults = {name: value for name in SAMPLING_FLAGS if (value := getattr(arguments, name)) is not None}
    _check(defaults)
    if (arguments.input is None) != (arguments.output is None):
        raise SetupError("--input and --output go together.")
    if arguments.input is not None:
        if arguments.chat:
            raise SetupError("--chat goes with --prompt. In a file, give each line messages instead of a prompt.")
        return answer_file(arguments.input, arguments.output, settings, defaults, start_local_engine)
    chat = {"messages": [{"role": "user", "content": arguments.prompt}]}
    body = parse_json(json.dumps(chat if arguments.chat else {"prompt": arguments.prompt}))  # It may be bad Unicode.
    (choice,) = start_local_engine(settings).answer(body, arguments.chat, defaults).result()["choices"]
    message = choice.get("message", {})
    if reasoning := message.get("reasoning_content"):
        print(reasoning, file=sys.stderr)
    print(message["content"] or "" if arguments.chat else choice["text"])
    if arguments.chat and choice["finish_reason"] == "length":
        print("The answer was cut short. Give a larger --max-tokens.", file=sys.stderr)
    return 0


def start_local_engine(settings: Settings) -> "LocalEngine":
    from podserve.cluster.offline.engine import LocalEngine

    with Phases() as phases:
        return LocalEngine(settings, phases.follow)


def _check(defaults: dict[str, Any]) -> None:
    """Now, and not for every line once the model has loaded."""
    from podserve.api.sampling_params import SamplingParams

    try:
        SamplingParams(**defaults)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{flag(str(problem['loc'][0]))}: {problem['msg']}.") from None
