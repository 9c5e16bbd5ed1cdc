"""Mistral's models."""

import hashlib
import re
import uuid
from collections.abc import Container

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat
from podserve.api.parsers.reasoning_format import ReasoningFormat

NAME_THEN_ARGUMENTS = CallSyntax(
    first="[TOOL_CALLS]", later="[TOOL_CALLS]", middle="[ARGS]", after_name=r"(?:\[CALL_ID\]\w{0,64})?"
)
SPACED_LIST = CallSyntax(first="[TOOL_CALLS] [", later=", ", last="]")
LIST = CallSyntax(first="[TOOL_CALLS][", later=", ", last="]")
ID_LENGTH = 9  # Their templates refuse any other, and take only letters and digits.


def _syntax(template: str, vocabulary: Container[str]) -> CallSyntax:
    if "[ARGS]" in template:
        return NAME_THEN_ARGUMENTS
    if SPACED_LIST.first in template:
        return SPACED_LIST
    if "[TOOL_CALLS]" in template:
        return LIST
    return NAME_THEN_ARGUMENTS if "[ARGS]" in vocabulary else LIST


class MistralTools(JsonToolFormat):
    template_signs = "[TOOL_CALLS]", "[ARGS]"
    preamble_anchor = "[TOOL_CALLS]"  # A turn of its own would break the alternation of user and assistant.

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        self.syntax = _syntax(template, vocabulary)
        super().__init__(template, vocabulary)
        self.markers = [*self.markers, "[CALL_ID]"]

    def new_call_id(self, name: str, number: int) -> str:
        return uuid.uuid4().hex[:ID_LENGTH]

    def adapt_call_id(self, call_id: str, name: str, number: int) -> str:
        if re.fullmatch(f"[a-zA-Z0-9]{{{ID_LENGTH}}}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]


class MistralReasoning(ReasoningFormat):
    signs = ("[THINK]",)
    opening = "[THINK]"
    closing = "[/THINK]"

    def adapt_message(self, message: Json) -> None:
        message["content"] = self.opening + message["reasoning_content"] + self.closing + message["content"]
