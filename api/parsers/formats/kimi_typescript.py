"""Tools as declarations in TypeScript, which is how Kimi K2.5 and later were taught to read them."""

import json
from typing import Any

from podserve.api.http.schemas import Json

INDENT = "  "
TYPE_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
# The keywords that a comment shows for each type, in their order there.
LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
ROOT_NAME = "parameters"


def declare_tools(tools: list[Json]) -> str:
    lines = [line for tool in tools for line in _function_lines(tool["function"])]
    return "\n".join(["# Tools", "", "## functions", "namespace functions {", *lines, "}", ""])


def in_declared_order(schema: Any) -> Any:
    """The same schema, with every object's properties in the order of its declaration."""
    if isinstance(schema, list):
        return [in_declared_order(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    ordered = {keyword: in_declared_order(value) for keyword, value in schema.items()}
    if keys := _sorted_keys(schema):
        ordered["properties"] = {key: ordered["properties"][key] for key in keys}
    return ordered


def _required_keys(schema: Json) -> set[str]:
    return {key for key in _field(schema, "required", list) if isinstance(key, str)}


def _sorted_keys(schema: Json) -> list[str]:
    required = _required_keys(schema)
    return sorted(_field(schema, "properties", dict), key=lambda key: (key not in required, key))


def _function_lines(function: Json) -> list[str]:
    parameters, lines = function.get("parameters", {}), []
    argument = _object(parameters, indent="")
    if '"$ref": "#"' in json.dumps(parameters):
        lines.append(f"interface {ROOT_NAME} {argument}")
        argument = ROOT_NAME
    definitions = _field(parameters, "definitions", dict) | _field(parameters, "$defs", dict)  # zod writes the first.
    for name, schema in sorted(definitions.items()):
        lines += _comment(_field(schema, "description", str), indent="")
        lines.append(f"interface {name} {_type(schema, indent='')}")
    lines += _comment(function.get("description", ""), indent="")
    return [*lines, f"type {function['name']} = (_: {argument}) => any;"]


def _field[T](schema: Any, keyword: str, kind: type[T]) -> T:
    """Empty if it is missing or malformed."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def _comment(text: str, indent: str) -> list[str]:
    return [f"{indent}// {line}" if line else "" for line in text.split("\n")] if text else []


def _notes(schema: Any, indent: str) -> list[str]:
    lines = _comment(_field(schema, "description", str), indent)
    is_plain = not _field(schema, "enum", list) and not _field(schema, "anyOf", list)
    keywords = LIMITS.get(_field(schema, "type", str), ()) if is_plain else ()
    limits = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return lines + _comment(limits, indent)


def _type(schema: Any, indent: str) -> str:
    if reference := _field(schema, "$ref", str):
        return ROOT_NAME if reference == "#" else reference.rpartition("/")[2]
    if branches := _field(schema, "anyOf", list) or _field(schema, "oneOf", list):
        return " | ".join(_type(branch, indent) for branch in branches)
    if values := _field(schema, "enum", list):
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
    name = _field(schema, "type", str)
    if name == "object":
        return _object(schema, indent)
    if name == "array":
        return _array(schema.get("items"), indent)
    names = map(str, _field(schema, "type", list) or [name or "any"])
    return " | ".join(TYPE_NAMES.get(name, name) for name in names)


def _array(items: Any, indent: str) -> str:
    inner = indent + INDENT
    if notes := _notes(items, inner):
        return "\n".join(["Array<", *notes, inner + _type(items, inner), indent + ">"])
    return f"Array<{_type(items, indent)}>"


def _object(schema: Json, indent: str) -> str:
    inner = indent + INDENT
    properties, required = _field(schema, "properties", dict), _required_keys(schema)
    members = [_member(key if key in required else key + "?", properties[key], inner) for key in _sorted_keys(schema)]
    additional = schema.get("additionalProperties")
    if additional is not None:
        members.append(f"{inner}[k: string]: {'never' if additional is False else _type(additional, inner)}")
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _member(name: str, schema: Any, indent: str) -> str:
    lines = _notes(schema, indent)
    default = schema.get("default") if isinstance(schema, dict) else None
    if default is not None:
        shown = str(default) if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
        lines.append(f"{indent}// Default: {shown}")
    return "\n".join([*lines, f"{indent}{name}: {_type(schema, indent)}"])
