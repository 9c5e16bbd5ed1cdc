"""Puts a conversation as its template needs it. Some templates would fail, and some would drop a message unseen."""

import itertools
import json
import re
import secrets

from podserve.api.http.schemas import Json
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.tool_format import ToolFormat
from podserve.api.tokenizer.control_tokens import unescape
from podserve.api.tokenizer.template_traits import TemplateTraits

SYSTEM_ROLES = "system", "developer"
PREAMBLE_KEY = "preamble"  # where a format that moves the content of a message with calls leaves a copy of it
# Stands, with a number, for a text that is put in after rendering.
TAG = f"tag{secrets.token_hex(8)}"
TAGS = re.compile(rf'"{TAG}r(?P<result>\d+)"|{TAG}c(?P<preamble>\d+)_')


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


class History:
    """One conversation. Render what `adapt_messages` and `adapt_tools` give, and pass the prompt to `fill_in`.

    The first two formats are those that the template itself shows. `--tool-call-parser` may have named another for
    the model's outputs.
    """

    def __init__(
        self,
        traits: TemplateTraits,
        tool_format: ToolFormat | None,
        reasoning_format: ReasoningFormat | None,
        output_tool_format: ToolFormat | None,
    ) -> None:
        self._traits = traits
        self._tool_format = tool_format
        self._reasoning_format = reasoning_format
        self._output_tool_format = output_tool_format
        self._results: list[str] = []
        self._preambles: dict[int, str] = {}  # by the index of the message

    def adapt_tools(self, tools: list[Json]) -> list[Json]:
        for tool in tools:
            if not self._traits.takes_bare_tools:
                tool["function"].setdefault("description", "")
                tool["function"].setdefault("parameters", {"type": "object"}).setdefault("properties", {})
            if self._tool_format:
                self._tool_format.adapt_tool(tool["function"])
        return tools

    def adapt_messages(self, messages: list[Json], tools: list[Json], image_placeholder: str = "") -> list[Json]:
        traits = self._traits
        if not (traits.shows_call_ids or traits.one_call_a_turn):
            _sort_results(messages, image_placeholder)
        if not traits.shows_lone_results:
            _make_lone_results_users(messages)
        if self._tool_format:
            _adapt_call_ids(messages, self._tool_format)
        for message in messages:
            self._adapt_message(message)
        if traits.one_call_a_turn:
            messages = _one_call_a_turn(messages)
        if not traits.takes_later_systems:
            messages = _with_one_system_first(messages)
        if tools and not traits.shows_tools and self._output_tool_format:
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            self._output_tool_format.list_tools(messages[0], tools)
        if traits.needs_user:
            messages = _with_a_user(messages)
        messages = self._in_turns(messages)
        if not traits.always_shows_system:
            messages = self._with_system_in_a_turn(messages)
        if not traits.shows_text_beside_calls:
            messages = self._keep_text_beside_calls(messages)
        if traits.quotes_results:
            self._tag_results(messages)
        return messages

    def fill_in(self, prompt: str) -> str:
        """Put in the texts that the template would have quoted or dropped."""
        if not (self._results or self._preambles):
            return prompt
        pieces, position = [], 0
        for tag in TAGS.finditer(prompt):
            before, position = prompt[position : tag.start()], tag.end()
            if tag["result"]:
                pieces += [before, self._results[int(tag["result"])]]
            else:
                assert self._tool_format and self._tool_format.preamble_anchor
                earlier, anchor, rest = before.rpartition(self._tool_format.preamble_anchor)
                pieces += [earlier, self._preambles.pop(int(tag["preamble"]), ""), anchor, rest]
        return "".join([*pieces, prompt[position:]])

    def _adapt_message(self, message: Json) -> None:
        if message["role"] == "developer" and not self._traits.knows_developer:
            message["role"] = "system"
        if message["role"] == "tool" and not self._traits.shows_results:
            message["role"] = self._tool_format.result_role if self._tool_format else "user"
        if message["role"] == "assistant":
            self._adapt_reasoning(message)
            self._adapt_calls(message)

    def _adapt_reasoning(self, message: Json) -> None:
        if "reasoning_content" in message and not self._traits.reads_reasoning_content:
            message["reasoning"] = message["reasoning_content"]
            if self._reasoning_format:
                self._reasoning_format.adapt_message(message)

    def _adapt_calls(self, message: Json) -> None:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if functions and not self._traits.shows_calls:
            del message["tool_calls"]
            message["content"] = self._with_written_calls(message["content"], functions)
            return
        for function in functions:
            if not self._traits.takes_object_arguments:
                function["arguments"] = as_text(function["arguments"])
            elif isinstance(function["arguments"], str) and not self._traits.takes_text_arguments:
                function["arguments"] = {"INVALID_JSON": function["arguments"]}

    def _with_written_calls(self, content: str, functions: list[Json]) -> str:
        if self._output_tool_format:
            calls = [(function["name"], function["arguments"]) for function in functions]
            return content + self._output_tool_format.write_calls(calls)
        lines = "\n".join(map(as_text, functions))
        return f"{content}\n{lines}" if content else lines

    def _with_system_in_a_turn(self, messages: list[Json]) -> list[Json]:
        """Gemma 2 has no system role. Mistral Nemo puts its text in the last user's turn, but only if that is last."""
        system, *others = messages
        if system["role"] not in SYSTEM_ROLES:
            return messages
        users = [message for message in others if message["role"] == "user"]
        if not users:
            return [system | {"role": "user"}, *others]
        user = users[-1] if self._traits.shows_system else users[0]
        user["content"] = join_paragraphs(system["content"], user["content"])
        return others

    def _in_turns(self, messages: list[Json]) -> list[Json]:
        """Some templates insist that a user and the assistant take turns."""
        turns: list[Json] = []
        for message in messages:
            role = message["role"]
            is_empty = not message["content"] and "tool_calls" not in message
            if role == "assistant" and is_empty and not self._traits.takes_empty_assistant:
                continue
            if role == "user" and turns:
                turns += self._missing_results(turns[-1])
            previous_role = turns[-1]["role"] if turns else "system"
            if (previous_role, role) not in self._traits.refused_sequences:
                turns.append(message)
            elif previous_role == "system":
                turns += [{"role": "user", "content": ""}, message]
            else:
                _merge(turns[-1], message)
        return turns or messages

    def _missing_results(self, message: Json) -> list[Json]:
        """Empty ones, for calls that a user interrupted."""
        if message["role"] != "assistant" or self._traits.takes_calls_without_results:
            return []
        calls = message.get("tool_calls", ())
        return [{"role": "tool", "content": "", "tool_call_id": call.get("id")} for call in calls]

    def _keep_text_beside_calls(self, messages: list[Json]) -> list[Json]:
        last_turn_start = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and "tool_calls" not in message:
                last_turn_start = index + 1

        kept = []
        for index, message in enumerate(messages):
            text = message.get(PREAMBLE_KEY) or message["content"]
            if "tool_calls" in message and text:
                if self._tool_format and self._tool_format.preamble_anchor:
                    self._tag_preamble(message, index, self._tool_format.preamble(text, index >= last_turn_start))
                else:
                    kept.append({"role": "assistant", "content": text})
                    message["content"] = ""
            kept.append(message)
        return kept

    def _tag_preamble(self, message: Json, index: int, preamble: str) -> None:
        """The tag goes in the name of the first call, which every template shows."""
        if preamble:
            function = message["tool_calls"][0]["function"]
            function["name"] = f"{TAG}c{index}_{function['name']}"
            self._preambles[index] = preamble
            message["content"] = ""

    def _tag_results(self, messages: list[Json]) -> None:
        for message in messages:
            if message["role"] == "tool":
                self._results.append(message["content"])
                message["content"] = f"{TAG}r{len(self._results) - 1}"


def _make_lone_results_users(messages: list[Json]) -> None:
    """A client that shortens its history may keep a result, and drop its call."""
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        elif not follows_call:
            message["role"] = "user"


def _adapt_call_ids(messages: list[Json], tool_format: ToolFormat) -> None:
    """A result gets the id of the first unanswered call that had its own, since calls may share one or have none."""
    numbers = itertools.count()
    unanswered: dict[str, list[str]] = {}  # adapted ids, by the given one

    def put(holder: Json, key: str, adapted: str) -> None:
        if adapted != unescape(holder.get(key, "")):  # Otherwise it must stay escaped.
            holder[key] = adapted

    for message in messages:
        if "tool_calls" in message:
            unanswered = {}
        for call in message.get("tool_calls", ()):
            given = unescape(call.get("id", ""))
            adapted = tool_format.adapt_call_id(given, call["function"]["name"], next(numbers))
            unanswered.setdefault(given, []).append(adapted)
            put(call, "id", adapted)
        if message["role"] == "tool":
            given = unescape(message.get("tool_call_id", ""))
            waiting = unanswered.get(given)
            put(message, "tool_call_id", waiting.pop(0) if waiting else tool_format.adapt_call_id(given, "unknown", 0))


def _with_one_system_first(messages: list[Json]) -> list[Json]:
    if not any(message["role"] in SYSTEM_ROLES for message in messages[1:]):
        return messages
    texts = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    return [{"role": "system", "content": join_paragraphs(*texts)}, *others]


def _with_a_user(messages: list[Json]) -> list[Json]:
    """An agent that shortens its history may keep only its calls and their results."""
    if any(message["role"] == "user" for message in messages):
        return messages
    systems = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return [*systems, {"role": "user", "content": ""}, *messages[len(systems) :]]


def _merge(turn: Json, later: Json) -> None:
    turn["content"] = join_paragraphs(turn["content"], later["content"])
    if "reasoning_content" in later:
        turn["reasoning_content"] = join_paragraphs(turn.get("reasoning_content", ""), later["reasoning_content"])
    if "tool_calls" in later:
        turn["tool_calls"] = turn.get("tool_calls", []) + later["tool_calls"]


def _sort_results(messages: list[Json], image_placeholder: str) -> None:
    """Where the prompt has no ids, only their order tells the model which result is which call's."""
    for index, message in enumerate(messages):
        calls = {call.get("id"): call for call in message.get("tool_calls", ())}
        if len(calls) < 2 or len(calls) < len(message["tool_calls"]):  # They may share an id.
            continue
        following = slice(index + 1, index + 1 + len(calls))
        results = {result.get("tool_call_id"): result for result in messages[following] if result["role"] == "tool"}
        if len(results) < len(messages[following]) or not results.keys() <= calls.keys():
            continue
        if image_placeholder and any(image_placeholder in result["content"] for result in results.values()):
            # Images fill their placeholders in the request's order, so here the calls move instead.
            message["tool_calls"] = [calls[call_id] for call_id in results | calls]
        else:
            messages[following] = [results[call_id] for call_id in calls if call_id in results]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, just before its result. The first of those turns has the text."""
    turns: list[Json] = []
    waiting_calls: list[Json] = []
    unused_fields: Json = {}  # of the message that had them

    def add_turn(call_index: int) -> None:
        call = waiting_calls.pop(call_index)
        turns.append({"role": "assistant", "content": "", **unused_fields, "tool_calls": [call]})
        unused_fields.clear()

    for message in messages:
        while waiting_calls and message["role"] != "tool":
            add_turn(0)
        if message.get("tool_calls"):
            waiting_calls, unused_fields = list(message["tool_calls"]), dict(message)
            continue
        if waiting_calls:
            ids = [call.get("id") for call in waiting_calls]
            result_id = message.get("tool_call_id")
            add_turn(ids.index(result_id) if result_id in ids else 0)
        turns.append(message)
    while waiting_calls:
        add_turn(0)
    return turns
