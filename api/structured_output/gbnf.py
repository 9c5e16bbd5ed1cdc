"""Takes a grammar in Lark or in GBNF, and gives Lark. `gbnf_converter.py` is the process that converts."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

from podserve.common.grammar.processes import TOO_COMPLEX, GrammarError

CONVERTER = [sys.executable, "-P", str(Path(__file__).with_name("gbnf_converter.py"))]
ATTEMPTS = 2  # The converter's first death may have had another cause than the grammar.
LARK_START = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE)


def as_lark(grammar: str) -> str:
    if LARK_START.search(grammar):
        return grammar
    for _ in range(ATTEMPTS):
        try:
            result = _convert(grammar)
        except subprocess.CalledProcessError:
            continue
        if "error" in result:
            raise GrammarError(result["error"])
        return result["lark"]
    raise GrammarError(TOO_COMPLEX)


@functools.lru_cache(maxsize=256)
def _convert(gbnf: str) -> dict[str, str]:
    """If the process dies, this raises, and so nothing is remembered."""
    process = subprocess.run(CONVERTER, input=json.dumps(gbnf), capture_output=True, text=True, check=True)
    return json.loads(process.stdout)
