"""Compiles a grammar in a process of its own, since a long chain of rules overflows llguidance's stack.

Lark or GBNF comes on standard input. JSON with `lark` or `error` goes to standard output.
"""

import json
import resource
import sys
import threading

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

CPU_SECONDS = 2
STACK_BYTES = 2**20  # An eighth of the usual, so that what passes here has room to spare in the Api.


def judge(text: str) -> dict[str, str]:
    try:
        lark = any_to_lark(text)
    except Exception as error:
        return {"error": f"It is neither Lark nor GBNF: {error}"}
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return {"error": messages[0]} if failed else {"lark": lark}


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CPU, CPU_SECONDS), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(judge(json.load(sys.stdin))))).start()
