"""What a chat template accepts and what it shows, found by rendering small conversations with it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from podserve.api.http.schemas import Json

# From messages, tools and other variables to a prompt, which is empty if the template refuses them.
Render = Callable[[list[Json], list[Json] | None, Json], str]
Turn = str | Json  # a message, or a role that then says `Said` and its index

SYSTEM, DEVELOPER, USER, ASSISTANT, RESULT = "system", "developer", "user", "assistant", "tool"
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
CALL_ID = "Probe1Id0"  # Mistral takes nine letters or digits.
TOOL: Json = {
    "type": "function",
    "function": {"name": "probe", "description": "Probes.", "parameters": {"type": "object", "properties": {}}},
}
BARE_TOOL = {"type": "function", "function": {"name": "probe"}}


@dataclass(frozen=True)
class TemplateTraits:
    generation_prompt: str  # all of a prompt with one message
    knows_developer: bool
    shows_system: bool
    always_shows_system: bool
    takes_later_systems: bool  # after the first message
    refused_sequences: frozenset[tuple[str, str]]  # of two roles, where "system" also stands for the start
    needs_user: bool  # somewhere in the conversation
    takes_empty_assistant: bool
    reads_reasoning_content: bool
    shows_tools: bool
    takes_bare_tools: bool  # with neither a description nor parameters
    shows_calls: bool
    takes_object_arguments: bool
    takes_text_arguments: bool
    takes_calls_without_results: bool
    one_call_a_turn: bool
    shows_text_beside_calls: bool  # before them
    shows_call_ids: bool
    shows_results: bool
    shows_lone_results: bool  # with no call before them
    quotes_results: bool  # as a JSON string
    efforts: tuple[str, ...]  # the values of reasoning_effort that it takes
    effort_is_switch: bool  # Only that turns thinking on.


def _calling(*arguments: object, content: str = "") -> Json:
    """A message with a call for each of the arguments."""
    calls = [{"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": own}} for own in arguments]
    return {"role": ASSISTANT, "content": content, "tool_calls": calls}


def thinking_variables(traits: TemplateTraits, given: Json, effort: str | None) -> Json:
    """The given variables, and each other that a template may use for the same wish. It ignores those it does not."""
    variables = given | {"reasoning_effort": effort} if effort else dict(given)
    wishes = [given.get("enable_thinking"), given.get("thinking"), effort and effort != "none"]
    is_thinking = next((wish for wish in wishes if isinstance(wish, bool)), None)
    if is_thinking is not None:
        variables = {"enable_thinking": is_thinking, "thinking": is_thinking} | variables
        if not is_thinking:
            variables.setdefault("thinking_budget", 0)  # Seed-OSS's
        if traits.effort_is_switch:
            variables["reasoning_effort"] = variables.get("reasoning_effort", "high") if is_thinking else "none"

    wanted = variables.get("reasoning_effort")
    # Of two that are as near, the higher wins: to Qwen3.8, which has medium and xhigh, high must not mean less effort.
    levels = [level for level in reversed(traits.efforts) if level != "none"]
    if wanted in EFFORTS and wanted not in traits.efforts and levels:  # Mistral Small 4 takes only none and high.
        variables["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)))
    return variables


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render

    def prompt(self, *turns: Turn, tool: Json | None = None) -> str:
        messages = []
        for index, turn in enumerate(turns):
            message = dict(turn) if isinstance(turn, dict) else {"role": turn, "content": f"Said{index}"}
            if message["role"] == RESULT:
                message["tool_call_id"] = CALL_ID
            messages.append(message)
        return self._render(messages, [tool] if tool else None, {})

    def prompt_with(self, **variables: object) -> str:
        return self._render([{"role": USER, "content": "Said0"}], None, variables)

    def prompt_with_tool(self, *turns: Turn) -> str:
        return self.prompt(*turns, tool=TOOL)

    def shows(self, *turns: Turn) -> bool:
        """Whether each turn that is given as a role reaches the prompt."""
        prompt = self.prompt(*turns)
        return all(f"Said{index}" in prompt for index, turn in enumerate(turns) if isinstance(turn, str))

    def refused_sequences(self, call: Turn) -> frozenset[tuple[str, str]]:
        conversations: dict[tuple[str, str], list[Turn]] = {
            (SYSTEM, ASSISTANT): [ASSISTANT, USER],
            (USER, USER): [USER, USER],
            (ASSISTANT, ASSISTANT): [USER, ASSISTANT, ASSISTANT, USER],
            (RESULT, USER): [USER, call, RESULT, USER],
        }
        return frozenset(roles for roles, turns in conversations.items() if not self.shows(*turns))


def find_traits(render: Render, template: str) -> TemplateTraits:
    probe = _Prober(render)
    takes_objects = "Argued" in probe.prompt_with_tool(USER, _calling({"key": "Argued"}), RESULT)
    takes_texts = "Argued" in probe.prompt_with_tool(USER, _calling('{"key": "Argued"}'), RESULT)

    def arguments(word: str) -> object:
        return {"key": word} if takes_objects else json.dumps({"key": word})

    first, second = arguments("First"), arguments("Second")
    two_rounds = probe.prompt_with_tool(
        USER, _calling(first, content="Beside"), RESULT, _calling(second, content="Again"), RESULT, ASSISTANT, USER
    )
    # DeepSeek-V3's template writes only the first round of calls rightly.
    garbles_calls = "Beside" in two_rounds and "Again" not in two_rounds
    shows_calls = (takes_objects or takes_texts) and not garbles_calls
    call: Turn = _calling(first) if shows_calls else ASSISTANT

    plain = probe.prompt(USER)
    with_tool = probe.prompt_with_tool(USER)
    with_result = probe.prompt_with_tool(USER, call, RESULT)
    with_two_lines = probe.prompt_with_tool(USER, call, {"role": RESULT, "content": "Two\nlines"})
    with_parallel_calls = probe.prompt_with_tool(USER, _calling(first, second), RESULT, RESULT)
    takes_two_systems = probe.shows(SYSTEM, SYSTEM, USER)
    by_effort = {effort: probe.prompt_with(reasoning_effort=effort) for effort in EFFORTS}
    ignores_switches = probe.prompt_with(enable_thinking=True, thinking=True) == plain
    return TemplateTraits(
        generation_prompt=plain,
        knows_developer="developer" in template and probe.shows(DEVELOPER, USER),
        shows_system=probe.shows(SYSTEM, USER),
        always_shows_system=probe.shows(SYSTEM, USER, ASSISTANT),
        takes_later_systems=takes_two_systems and probe.shows(SYSTEM, USER, ASSISTANT, SYSTEM, USER),
        refused_sequences=probe.refused_sequences(call),
        needs_user=not probe.shows(SYSTEM),
        takes_empty_assistant=probe.shows(USER, {"role": ASSISTANT, "content": ""}, USER),
        reads_reasoning_content="reasoning_content" in template,
        shows_tools=with_tool != plain if with_tool else "tools" in template,
        takes_bare_tools=bool(probe.prompt(USER, tool=BARE_TOOL)),
        shows_calls=shows_calls,
        takes_object_arguments=takes_objects,
        takes_text_arguments=takes_texts,
        takes_calls_without_results=probe.shows(USER, call, USER),
        one_call_a_turn=shows_calls and "Second" not in with_parallel_calls,
        shows_text_beside_calls="Beside" in two_rounds.partition("First")[0],
        shows_call_ids=CALL_ID in with_result,
        shows_results="Said2" in with_result,
        quotes_results='"Two\\nlines"' in with_two_lines,
        shows_lone_results=probe.shows(USER, ASSISTANT, RESULT) and probe.shows(RESULT, ASSISTANT, USER),
        efforts=tuple(effort for effort in EFFORTS if by_effort[effort]),
        effort_is_switch=ignores_switches and by_effort["none"] == plain != by_effort["high"],
    )
