"""Earlier calls and reasoning, put as each template needs them. Some would fail, and some would drop them unseen."""

import hashlib
import re
import uuid

from ..bodies import Json
from .formats import HARMONY, LLAMA, MISTRAL_THINKING, Calls

INSTRUCTING = "system", "developer"


def new_id(calls: Calls | None) -> str:
    return uuid.uuid4().hex[:9] if calls and calls.name == "mistral" else f"call_{uuid.uuid4().hex[:24]}"


def adapt(messages: list[Json], template: str, calls: Calls | None) -> list[Json]:
    if calls is HARMONY or "[TOOL_CALLS]" in template:
        messages = _one_system_message(messages)
    if "[TOOL_CALLS]" in template:
        messages = _in_turns(messages, has_system="[SYSTEM_PROMPT]" in template)
    for message in messages:
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        if "[TOOL_CALLS]" in template:
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
                if key in holder:
                    holder[key] = _short_id(holder[key])
        if "reasoning_content" in message and "reasoning_content" not in template:
            _place_reasoning(message, template, calls)
        if calls and "tool_calls" in message and "tool_calls" not in template:
            functions = [call["function"] for call in message.pop("tool_calls")]
            message["content"] += calls.write([(it["name"], it["arguments"]) for it in functions])
    return _one_call_a_turn(messages) if calls in (HARMONY, LLAMA) else messages


def _one_system_message(messages: list[Json]) -> list[Json]:
    others = [message for message in messages if message["role"] not in INSTRUCTING]
    texts = [message["content"] for message in messages if message["role"] in INSTRUCTING]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _in_turns(messages: list[Json], has_system: bool) -> list[Json]:
    """For Mistral, a user speaks only after a finished answer."""
    turns: list[Json] = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] in ("user", "tool"):
            turns[-1]["content"] += "\n\n" + message["content"]
        else:
            turns.append(message)
    users = [turn for turn in turns if turn["role"] == "user"]
    if users and turns[0]["role"] == "system" and not has_system:  # Nemo's does this only if the user spoke last.
        users[-1]["content"] = turns.pop(0)["content"] + "\n\n" + users[-1]["content"]
    return turns


def _short_id(given: str) -> str:
    """Mistral takes nine letters or digits. A call and its result get the same ones, in every request."""
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _place_reasoning(message: Json, template: str, calls: Calls | None) -> None:
    reasoning = message["reasoning"] = message["reasoning_content"]
    if calls is HARMONY:
        # Beside a call, its template takes one text only.
        beside = message["content"] if "tool_calls" in message else ""
        message["thinking"] = "\n\n".join(filter(None, [reasoning, beside]))
        message["content"] = message["content"].removeprefix(beside)
    elif MISTRAL_THINKING.opening in template:
        message["content"] = MISTRAL_THINKING.opening + reasoning + MISTRAL_THINKING.closing + message["content"]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each further call of a turn gets its own, after the result of the one before."""
    turns: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            turns += waiting
            waiting = []
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
            continue
        if waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            turns.append(waiting.pop(ids.index(it) if (it := message.get("tool_call_id")) in ids else 0))
        turns.append(message)
    return turns + waiting
