"""Turns GBNF into Lark in a process of its own, since the converter's time and memory have no bound.

The grammar comes on standard input. JSON with `lark` or `error` goes to standard output.
"""

import json
import os
import resource
import sys

from llguidance.gbnf_to_lark import any_to_lark

LIMITS = {resource.RLIMIT_CPU: 2, resource.RLIMIT_DATA: 2**27, resource.RLIMIT_CORE: 0}


def convert(text: str) -> dict[str, str]:
    try:
        return {"lark": any_to_lark(text)}
    except Exception as error:
        return {"error": f"It is neither Lark nor GBNF: {error}"}


if __name__ == "__main__":
    os.nice(5)
    for limit, most in LIMITS.items():
        resource.setrlimit(limit, (most, most))
    print(json.dumps(convert(json.load(sys.stdin))))
