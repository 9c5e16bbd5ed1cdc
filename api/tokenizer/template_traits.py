"""What a chat template accepts and what it shows, found by rendering small conversations with it."""

from collections.abc import Callable
from dataclasses import dataclass

from podserve.api.http.schemas import Json

# From messages and tools to a prompt, which is empty if the template refuses them.
Render = Callable[[list[Json], list[Json] | None], str]

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
CALL_ID = "Probe1Id0"  # Mistral takes nine letters or digits.
TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "Probes.", "parameters": {"type": "object", "properties": {}}},
}
BARE_TOOL = {"type": "function", "function": {"name": "probe"}}


@dataclass(frozen=True)
class Traits:
    generation_prompt: str  # all of a prompt with one message
    knows_developer: bool
    shows_system: bool
    always_shows_system: bool
    takes_later_systems: bool  # after the first message
    refused_sequences: frozenset[tuple[str, str]]  # of two roles, where "system" also stands for the start
    takes_empty_answers: bool
    shows_tools: bool
    takes_bare_tools: bool  # with neither a description nor parameters
    shows_calls: bool
    takes_object_arguments: bool
    takes_text_arguments: bool
    takes_unanswered_calls: bool
    one_call_a_turn: bool
    shows_text_beside_calls: bool
    shows_call_ids: bool
    shows_results: bool
    quotes_results: bool  # as a JSON string


def _calling(*arguments: object, content: str = "") -> Json:
    calls = [{"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": own}} for own in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render

    def prompt(self, *turns: str | Json, tools: bool = False) -> str:
        """A turn is a message, or the letter of a role, which says `Said` and its place."""
        messages = []
        for place, turn in enumerate(turns):
            message = dict(turn) if isinstance(turn, dict) else {"role": ROLES[turn], "content": f"Said{place}"}
            messages.append(message | ({"tool_call_id": CALL_ID} if message["role"] == "tool" else {}))
        return self._render(messages, [TOOL] if tools else None)

    def shows(self, *turns: str | Json) -> bool:
        """Whether each turn that is given as a letter reaches the prompt."""
        prompt = self.prompt(*turns)
        return all(f"Said{place}" in prompt for place, turn in enumerate(turns) if isinstance(turn, str))


def find_traits(render: Render, template: str) -> Traits:
    probe = _Prober(render)
    as_object = "Argued" in probe.prompt("u", _calling({"key": "Argued"}), "t", tools=True)
    as_text = "Argued" in probe.prompt("u", _calling('{"key": "Argued"}'), "t", tools=True)
    first, second = ({"key": word} if as_object else f'{{"key": "{word}"}}' for word in ("First", "Second"))
    rounds = _calling(first, content="Beside"), "t", _calling(second, content="Again"), "t"
    beside = probe.prompt("u", *rounds, "a", "u", tools=True)
    # DeepSeek-V3's template writes only the first round of calls rightly.
    garbles_calls = "Beside" in beside and "Again" not in beside
    shows_calls = (as_object or as_text) and not garbles_calls
    call: str | Json = _calling(first) if shows_calls else "a"
    after_result = probe.prompt("u", call, "t", tools=True)
    sequences: dict[tuple[str, str], list[str | Json]] = {
        ("system", "assistant"): ["a", "u"],
        ("user", "user"): ["u", "u"],
        ("assistant", "assistant"): ["u", "a", "a", "u"],
        ("tool", "user"): ["u", call, "t", "u"],
    }
    with_tools = probe.prompt("u", tools=True)
    return Traits(
        generation_prompt=probe.prompt("u"),
        knows_developer="developer" in template and probe.shows(*"du"),
        shows_system=probe.shows(*"su"),
        always_shows_system=probe.shows(*"sua"),
        takes_later_systems=probe.shows(*"ssu") and probe.shows(*"suasu"),
        refused_sequences=frozenset(roles for roles, turns in sequences.items() if not probe.shows(*turns)),
        takes_empty_answers=probe.shows("u", {"role": "assistant", "content": ""}, "u"),
        shows_tools=with_tools != probe.prompt("u") if with_tools else "tools" in template,
        takes_bare_tools=bool(render([{"role": "user", "content": "Said"}], [BARE_TOOL])),
        shows_calls=shows_calls,
        takes_object_arguments=as_object,
        takes_text_arguments=as_text,
        takes_unanswered_calls=probe.shows("u", call, "u"),
        one_call_a_turn=shows_calls and "Second" not in probe.prompt("u", _calling(first, second), *"tt", tools=True),
        shows_text_beside_calls="Beside" in beside,
        shows_call_ids=CALL_ID in after_result,
        shows_results="Said2" in after_result,
        quotes_results='"Two\\nlines"'
        in probe.prompt("u", call, {"role": "tool", "content": "Two\nlines"}, tools=True),
    )
