"""A model of each family without a server: what its parser makes of a text, and what its grammars allow."""

import functools
import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from podserve.api.openai.protocol import ChatRequest
from podserve.api.openai.tool_choice import output_grammar, parser_config
from podserve.api.parsers.output_parser import OutputParser
from podserve.api.tokenizer.chat_template import Tokenizer
from support.api.tools import (
    CALLS,
    CITY,
    FAMILIES,
    ONE_CALL,
    TOOLS,
    USER,
    VOCAB_SIZE,
    make_checkpoint,
    read_template,
    written,
)

ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
THOUGHTS = {
    "qwen3": "<think>\nHm.\n</think>\n\n",
    "qwen3-thinking": "Hm.\n</think>\n\n",
    "deepseek-r1": "Hm.\n</think>\n\n",
    "granite-3.3": "<think>Hm.</think>",
    "ministral-3": "[THINK]Hm.[/THINK]",
    "gpt-oss": ANALYSIS,
}
STRUCTURE = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}]
every_family = pytest.mark.parametrize("family", FAMILIES)


def _request(messages=USER, tools=TOOLS, **body):
    request = ChatRequest.parse({"messages": messages, "tools": tools, **body})
    return request, request.params().structured_outputs


class Model:
    """With `special`, its markers are tokens. Otherwise it spells them."""

    def __init__(self, folder, family, special):
        self.family, self.truth = family, make_checkpoint(folder, family if special else None)
        self.tokenizer = Tokenizer(folder, VOCAB_SIZE, None if special else read_template(family))
        self.calls, self.thought = CALLS[: 1 if family in ONE_CALL else 2], THOUGHTS.get(family, "")
        self.lead = FINAL if family == "gpt-oss" else ""

    def parser_config(self, **body):
        request, structure = _request(**body)
        return parser_config(self.tokenizer, request, self.tokenizer.render(request), bool(structure))

    def output_grammar(self, **body):
        request, structure = _request(**body)
        return output_grammar(self.tokenizer, request, self.parser_config(**body), structure)

    def parse(self, text, **body):
        """It must come out the same when whole, cut at any one place, and a character at a time."""
        config = self.parser_config(**body)
        whole = parse(config, text)
        for cuts in [range(len(text) + 1), *([cut] for cut in range(len(text)))]:
            assert parse(config, text, cuts) == whole, (text, cuts)
        return whole

    def matcher(self, **body):
        tokenizer = LLTokenizer(self.tokenizer.as_json(), eos_token=self.truth.eos_token_id)
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(self.output_grammar(**body).grammar), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, matcher, text):
        """Whether the text may be a whole output. A marker that holds `SEPARATOR` is spelled."""
        matcher = matcher.deep_copy()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*self.tokenizer.encode_rendered(text), self.truth.eos_token_id]
        )

    def grammar(self, **body):
        return functools.partial(self.accepts, self.matcher(**body))

    def write(self, calls):
        """Without the ids and other orders that templates allow, and the grammar does not."""
        if self.family == "gpt-oss":  # as in OpenAI's guide to the format
            head = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}"
            return "<|end|><|start|>assistant".join(head.format(*call) for call in dumped(calls))
        return re.sub(r', "id": "\w+"|\[CALL_ID\]\w+', "", written(self.truth, self.family, calls))


def parse(config, text, cuts=()):
    """The reasoning, the content and the calls of a text that arrives up to each of these positions in turn."""
    parser, reasoning, content, calls = OutputParser(config), "", "", []
    for end in [*cuts, None]:
        parser.feed(text[:end], has_ended=end is None)
        delta = parser.take_delta()
        reasoning += delta.reasoning
        content += delta.content
        for call in delta.tool_calls:
            if call.name:
                calls.append((call.name, ""))
            name, arguments = calls[call.index]
            calls[call.index] = name, arguments + call.arguments
    return reasoning, content, calls


def damage(rng, pieces, spares):
    """A few pieces are dropped, replaced or added."""
    damaged = list(pieces)
    for _ in range(rng.randrange(4)):
        start = rng.randint(0, len(damaged))
        damaged[start : start + rng.randrange(2)] = rng.choice([[], ["§"], [" " * 40], [rng.choice(spares)]])
    return "".join(damaged)


def dumped(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


HERMES = '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>'
