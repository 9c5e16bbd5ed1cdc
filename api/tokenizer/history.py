"""Puts a conversation as its template needs it. Some templates would fail, and some would drop a message unseen."""

import hashlib
import json
import re
import secrets
import uuid

from podserve.api.http.schemas import Json
from podserve.api.parsers.formats import HARMONY, MISTRAL_THINKING, Calls
from podserve.api.tokenizer.control_tokens import unescape
from podserve.api.tokenizer.template_traits import Traits

INSTRUCTING = "system", "developer"
MISTRAL_CALLS = "[TOOL_CALLS]"
# Stands, with a number, for a text that is put in after rendering.
TAG = f"tag{secrets.token_hex(8)}"
TAGS = re.compile(rf'"{TAG}r(\d+)"|{TAG}c(\d+)_')


def new_id(calls: Calls | None) -> str:
    return uuid.uuid4().hex[:9] if calls and calls.name == "mistral" else f"call_{uuid.uuid4().hex[:24]}"


def adapt_tool(tool: Json, traits: Traits, calls: Calls | None) -> Json:
    if not traits.takes_bare_tools:
        tool["function"].setdefault("description", "")
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
    if calls is HARMONY:  # Its template adds such a default to a string.
        properties = tool["function"].get("parameters", {}).get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            if isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf")) and "default" in schema:
                schema["default"] = _as_text(schema["default"])
    return tool


class History:
    """Render its `messages`, and then pass the prompt through `fill_in`."""

    def __init__(
        self, messages: list[Json], traits: Traits, template: str, calls: Calls | None, image_placeholder: str
    ) -> None:
        self._traits, self._template, self._calls = traits, template, calls
        self._results: list[str] = []
        self._preambles: dict[int, str] = {}  # by the number of the message
        if not (traits.shows_call_ids or traits.one_call_a_turn):
            _sort_results(messages, image_placeholder)
        for message in messages:
            self._adapt_message(message)
        if traits.one_call_a_turn:
            messages = _one_call_a_turn(messages)
        messages = self._in_turns(self._with_system_first(messages))
        self.messages = self._keep_text_beside_calls(self._with_system_in_a_turn(messages))
        for message in self.messages:
            if message["role"] == "tool" and traits.quotes_results:
                self._results.append(message["content"])
                message["content"] = f"{TAG}r{len(self._results) - 1}"

    def fill_in(self, prompt: str) -> str:
        """Put in the texts that the template would have quoted or dropped."""
        if not (self._results or self._preambles):
            return prompt
        call_start = "<|start|>" if self._calls is HARMONY else MISTRAL_CALLS
        pieces, at = [], 0
        for tag in TAGS.finditer(prompt):
            before, at = prompt[at : tag.start()], tag.end()
            if tag[1]:
                pieces += [before, self._results[int(tag[1])]]
            else:
                earlier, marker, rest = before.rpartition(call_start)
                pieces += [earlier, self._preambles.pop(int(tag[2]), ""), marker, rest]
        return "".join([*pieces, prompt[at:]])

    def _adapt_message(self, message: Json) -> None:
        traits = self._traits
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
        if message["role"] == "tool" and not traits.shows_results:
            message["role"] = "user"
        if MISTRAL_CALLS in self._template:
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
                if key in holder:
                    holder[key] = _short_id(unescape(holder[key]))
        if message["role"] == "assistant":
            self._adapt_answer(message)

    def _adapt_answer(self, message: Json) -> None:
        traits = self._traits
        if "reasoning_content" in message and "reasoning_content" not in self._template:
            _place_reasoning(message, self._template, self._calls)
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if functions and not traits.shows_calls:
            del message["tool_calls"]
            message["content"] += self._written(functions, after_text=bool(message["content"]))
            return
        for function in functions:
            if not traits.takes_object_arguments:
                function["arguments"] = _as_text(function["arguments"])
            elif isinstance(function["arguments"], str) and not traits.takes_text_arguments:
                function["arguments"] = {"INVALID_JSON": function["arguments"]}

    def _written(self, functions: list[Json], after_text: bool) -> str:
        if self._calls:
            return self._calls.write([(function["name"], function["arguments"]) for function in functions])
        return "\n" * after_text + "\n".join(map(_as_text, functions))

    def _with_system_first(self, messages: list[Json]) -> list[Json]:
        if self._traits.takes_later_systems or not any(message["role"] in INSTRUCTING for message in messages[1:]):
            return messages
        texts = [message["content"] for message in messages if message["role"] in INSTRUCTING]
        others = [message for message in messages if message["role"] not in INSTRUCTING]
        return [{"role": "system", "content": _joined(*texts)}, *others]

    def _with_system_in_a_turn(self, messages: list[Json]) -> list[Json]:
        """Gemma 2 has no system role. Mistral Nemo puts its text in the last user's turn, but only if that is last."""
        if self._traits.always_shows_system or messages[0]["role"] not in INSTRUCTING:
            return messages
        system, *others = messages
        if not (users := [message for message in others if message["role"] == "user"]):
            return [system | {"role": "user"}, *others]
        user = users[-1] if self._traits.shows_system else users[0]
        user["content"] = _joined(system["content"], user["content"])
        return others

    def _in_turns(self, messages: list[Json]) -> list[Json]:
        """Some templates insist that a user and the assistant take turns."""
        turns: list[Json] = []
        for message in messages:
            role, previous = message["role"], turns[-1]["role"] if turns else "system"
            is_empty = not (message["content"] or "tool_calls" in message)
            if role == "assistant" and is_empty and not self._traits.takes_empty_answers:
                continue
            if previous == "assistant" and "tool_calls" in turns[-1] and role == "user":
                turns += self._missing_results(turns[-1])
                previous = turns[-1]["role"]
            if (previous, role) not in self._traits.refused_sequences:
                turns.append(message)
            elif previous == "system":
                turns += [{"role": "user", "content": ""}, message]
            else:
                _merge(turns[-1], message)
        return turns or messages

    def _missing_results(self, message: Json) -> list[Json]:
        """Empty ones, for calls that a user interrupted."""
        if self._traits.takes_unanswered_calls:
            return []
        return [{"role": "tool", "content": "", "tool_call_id": call.get("id")} for call in message["tool_calls"]]

    def _keep_text_beside_calls(self, messages: list[Json]) -> list[Json]:
        if self._traits.shows_text_beside_calls:
            return messages
        answers = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and "tool_calls" not in turn]
        kept = []
        for number, message in enumerate(messages):
            text = message.get("preamble") or message["content"]
            if "tool_calls" not in message or not text:
                pass
            elif self._calls is HARMONY:
                if answers and number < answers[-1]:  # Until an answer follows, the template shows it as reasoning.
                    self._put_before(
                        message, number, f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|>"
                    )
            elif MISTRAL_CALLS in self._template:  # A turn of its own would break the alternation.
                self._put_before(message, number, text)
            else:
                kept.append({"role": "assistant", "content": text})
                message["content"] = ""
            kept.append(message)
        return kept

    def _put_before(self, message: Json, number: int, text: str) -> None:
        function = message["tool_calls"][0]["function"]
        function["name"] = f"{TAG}c{number}_{function['name']}"
        self._preambles[number], message["content"] = text, ""


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merge(turn: Json, later: Json) -> None:
    turn["content"] = _joined(turn["content"], later["content"])
    if "reasoning_content" in later:
        turn["reasoning_content"] = _joined(turn.get("reasoning_content", ""), later["reasoning_content"])
    if "tool_calls" in later:
        turn["tool_calls"] = turn.get("tool_calls", []) + later["tool_calls"]


def _sort_results(messages: list[Json], image_placeholder: str) -> None:
    """Where the prompt has no ids, only their order tells the model which result is which call's."""
    for number, message in enumerate(messages):
        calls = {call.get("id"): call for call in message.get("tool_calls", ())}
        run = slice(number + 1, number + 1 + len(calls))
        results = {result.get("tool_call_id"): result for result in messages[run] if result["role"] == "tool"}
        if len(calls) < 2 or len(calls) < len(message["tool_calls"]) or not results.keys() <= calls.keys():
            continue
        if len(results) < len(messages[run]):
            continue
        if image_placeholder and any(image_placeholder in result["content"] for result in results.values()):
            # Images fill their placeholders in the request's order, so here the calls move instead.
            message["tool_calls"] = [calls[call_id] for call_id in results | calls]
        else:
            messages[run] = [results[call_id] for call_id in calls if call_id in results]


def _short_id(given: str) -> str:
    """Mistral takes nine letters or digits. A call and its result get the same ones, in every request."""
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _place_reasoning(message: Json, template: str, calls: Calls | None) -> None:
    reasoning = message["reasoning"] = message["reasoning_content"]
    if calls is HARMONY:
        # Beside a call, its template takes one text only.
        beside = message["content"] if "tool_calls" in message else ""
        message["thinking"], message["preamble"] = _joined(reasoning, beside), beside
        message["content"] = message["content"].removeprefix(beside)
    elif MISTRAL_THINKING.opening in template:
        message["content"] = MISTRAL_THINKING.opening + reasoning + MISTRAL_THINKING.closing + message["content"]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, just before its result. The first of those turns has the text."""
    turns: list[Json] = []
    waiting: list[Json] = []
    rest: Json = {}

    def take(index: int) -> None:
        turns.append({"role": "assistant", "content": "", **rest, "tool_calls": [waiting.pop(index)]})
        rest.clear()

    for message in messages:
        while waiting and message["role"] != "tool":
            take(0)
        if message.get("tool_calls"):
            waiting, rest = list(message["tool_calls"]), dict(message)
            continue
        if waiting:
            ids = [call.get("id") for call in waiting]
            take(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
        turns.append(message)
    while waiting:
        take(0)
    return turns
