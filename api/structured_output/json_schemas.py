"""Rewrites the JSON schemas that pydantic, zod and MCP servers emit into ones that llguidance takes."""

import json
import re
from typing import Any

from podserve.api.http.schemas import Json

# With no bound, a model that is unsure may write white space until its tokens run out.
WHITE_SPACE = r"[\x20\n\t]{1,24}"

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's
ANNOTATIONS = {"title", "description", "default", "examples", "contentSchema"}
BEYOND_GRAMMARS = {"uniqueItems", "propertyNames", "unevaluatedProperties", "unevaluatedItems"}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
LARGEST_BOUND = 2**64  # Generators write the largest float for "no bound".
LONGEST_KEY_PATTERN = 4096  # An enum is copied to each place that refers to it.

# Keywords whose value is a schema or a list of them, and those whose value names schemas.
SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}

LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
RESPELLED = {r"\b": "", r"\B": "", r"\Z": "$", "[^]": r"[\s\S]"}


def json_rule(schema: Json, strict: bool = False, lenient: bool = False) -> str:
    """The right side of a Lark rule for JSON that follows the schema.

    Common keywords that no grammar can enforce are passed over, unless it is `strict`. With `lenient`, all such are.
    """
    options = {"whitespace_pattern": WHITE_SPACE, "coerce_one_of": not strict, "lenient": lenient}
    return "%json " + json.dumps(SchemaRewriter(schema, strict).result | {"x-guidance": options})


def without_look_around(pattern: str) -> str | None:
    """A pattern that matches all that this one does. None if it refers back to a group."""
    kept = []
    depth = 0  # of parentheses, within a look-around
    for piece in PATTERN_PIECE.findall(pattern):
        if re.fullmatch(r"\\[1-9k]", piece):
            return None
        if piece in LOOK_AROUND:
            depth += 1
        elif depth == 0:
            kept.append(RESPELLED.get(piece, piece))
        elif piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
    return "".join(kept)


def resolve_reference(root: Json, schema: Any) -> Json:
    """The schema, or the definition that it refers to. What is malformed is left for llguidance to report."""
    if isinstance(schema, dict) and "$ref" in schema:
        path, schema = str(schema["$ref"]).split("/")[1:], root
        for key in path:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


class SchemaRewriter:
    def __init__(self, root: Json, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._unions: list[tuple[Json, str]] = []  # with the names of their tags
        self._may_move_values = "/additionalProperties" not in json.dumps(root)  # No $ref leads into one.
        self.result: Json = self._rewrite(root)
        for union, tag in self._unions:
            self._require_tag(union, tag)

    def _rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self._rewrite(item) for item in given]
        if not isinstance(given, dict):
            return given
        schema = {}
        for keyword, value in given.items():
            if keyword in SUBSCHEMAS:
                schema[keyword] = self._rewrite(value)
            elif keyword in NAMED_SUBSCHEMAS and isinstance(value, dict):
                schema[keyword] = {name: self._rewrite(named) for name, named in value.items()}
            elif keyword not in ANNOTATIONS:
                schema[keyword] = value
        self._restate(schema)
        if not self._strict:
            self._relax(schema)
        return schema

    def _restate(self, schema: Json) -> None:
        """Changes that let through nothing which the schema forbids."""
        if schema.get("format") not in FORMATS:  # Such as pydantic's "path". A validator ignores one it does not know.
            schema.pop("format", None)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if schema.get("not") == {}:  # zod's undefined
            del schema["not"]
            schema["enum"] = []
        if "propertyNames" in schema:
            self._restate_keys(schema)
        match schema:
            case {"discriminator": {"propertyName": str(tag)}, "oneOf": list()} if "anyOf" not in schema:
                schema["anyOf"] = schema.pop("oneOf")  # With their tags, the branches cannot overlap.
                del schema["discriminator"]
                self._unions.append((schema, tag))

    def _restate_keys(self, schema: Json) -> None:
        """Turn `propertyNames`, which llguidance lacks, into `patternProperties`."""
        names = resolve_reference(self._root, schema["propertyNames"])
        rules = {key: value for key, value in names.items() if key != "type" and key not in ANNOTATIONS}
        match rules:
            case {"enum": list(keys), **others} if not others and len(keys) < LONGEST_KEY_PATTERN // 2:
                pattern = "^(" + "|".join(re.escape(str(key)) for key in keys) + ")$"
            case {"pattern": str(pattern), **others} if not others:
                pass
            case _:
                if names and not rules:  # Every key is a string.
                    del schema["propertyNames"]
                return
        is_record = not schema.get("properties") and not schema.get("patternProperties")
        is_usable = len(pattern) <= LONGEST_KEY_PATTERN and without_look_around(pattern) == pattern
        if is_record and is_usable and self._may_move_values:
            schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
            schema["additionalProperties"] = False
            del schema["propertyNames"]

    def _relax(self, schema: Json) -> None:
        """Changes that drop what no grammar can enforce."""
        for keyword in BEYOND_GRAMMARS:
            schema.pop(keyword, None)
        pattern = schema.get("pattern")
        if isinstance(pattern, str):
            schema["pattern"] = without_look_around(pattern) or ""
        for keyword in BOUNDS:
            bound = schema.get(keyword)
            if isinstance(bound, int | float) and abs(bound) > LARGEST_BOUND:
                del schema[keyword]
        properties, required = schema.get("properties"), schema.get("required", [])
        if isinstance(properties, dict) and isinstance(required, list) and len(required) < len(properties):
            schema.pop("minProperties", None)  # llguidance cannot count optional properties.
            schema.pop("maxProperties", None)

    def _require_tag(self, union: Json, tag: str) -> None:
        """A tag with a default is optional in the schema, yet pydantic cannot choose a branch without it."""
        for branch in union["anyOf"]:
            if isinstance(branch, dict) and isinstance(branch.get("anyOf"), list):
                self._require_tag(branch, tag)
            elif target := resolve_reference(self.result, branch):
                required = target.get("required", [])
                if isinstance(required, list) and tag not in required:
                    target["required"] = [*required, tag]
