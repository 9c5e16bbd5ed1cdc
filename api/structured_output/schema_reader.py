"""Reads a JSON schema as a union of plain schemas, for values that are not written as JSON.

llguidance understands schemas only for JSON. A tool format with a syntax of its own needs to know what each value may
be, both to parse it and to write its grammar.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from podserve.api.http.schemas import Json
from podserve.api.structured_output.json_schemas import BEYOND_GRAMMARS, BOUNDS

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
NUMBER_KEYWORDS = (*BOUNDS, "multipleOf")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
# The keywords that are understood, and what each must hold.
KEYWORDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(NUMBER_KEYWORDS, (int, float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    "type": (str, list),
    "const": object,
}
UNENFORCEABLE = {
    *BEYOND_GRAMMARS,
    *("not", "if", "contains", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
# A few references and unions can stand for any number of alternatives, so a reader's work has a limit. It grows with
# the schema's length. A step takes a few microseconds.
MIN_STEPS, MAX_STEPS = 1000, 30_000
ITEMS_PER_STEP = 16
MAX_DEPTH = 32


class SchemaError(ValueError):
    """It says what of a schema cannot be enforced."""


class SchemaReader:
    """What cannot be enforced is an error if the reader is strict, and is otherwise passed over."""

    def __init__(self, root: Json, is_strict: bool) -> None:
        self.root = root | {"type": "object"}
        self.is_strict = is_strict
        self._steps_left = min(MIN_STEPS + 2 * len(json.dumps(root)), MAX_STEPS)

    def alternatives(self, schema: Any) -> list[Json]:
        """Schemas of one `type` each, with no `$ref`, `const` or combinator but in their items and properties."""
        try:
            return self._alternatives(schema, depth=0)
        except SchemaError:
            if self.is_strict:
                raise
            return ANY_VALUE

    def pass_over(self, problem: str) -> None:
        if self.is_strict:
            raise SchemaError(problem)

    def _alternatives(self, schema: Any, depth: int) -> list[Json]:
        return [typed for flat in self._flatten(schema, depth) for typed in self._split_by_type(flat)]

    def _step(self, depth: int = 0, items: int = 0) -> None:
        self._steps_left -= 1 + items // ITEMS_PER_STEP
        if self._steps_left < 0 or depth > MAX_DEPTH:
            raise SchemaError("It has too many references and alternatives.")

    def _flatten(self, schema: Any, depth: int) -> list[Json]:
        self._step(depth, _size(schema))
        if isinstance(schema, bool):
            return [{}] if schema else []
        if not isinstance(schema, dict):
            raise SchemaError("Each part of it must be an object.")
        own = self._own_keywords(schema)
        unions = [[part] for part in own.pop("allOf", [])]
        if "$ref" in own:
            unions.append([self._resolve(own.pop("$ref"))])
        if "oneOf" in own and self.is_strict:
            self._check_exclusive(own["oneOf"], depth + 1)
        unions += [own.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]

        flats = [own]
        for union in unions:
            branches = [flat for branch in union for flat in self._flatten(branch, depth + 1)]
            flats = [self._merge(left, right) for left, right in itertools.product(flats, branches)]
        return flats

    def _own_keywords(self, schema: Json) -> Json:
        if isinstance(schema.get("items"), list):  # as before draft 2020-12
            schema = schema | {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
        own: Json = {}
        for keyword, value in schema.items():
            if keyword in KEYWORDS and isinstance(value, KEYWORDS[keyword]):
                own[keyword] = value
            elif keyword in KEYWORDS:
                self.pass_over(f"The value of {keyword} is invalid.")
            elif keyword in UNENFORCEABLE:
                self.pass_over(f"Leave {keyword} out.")
        if "type" in own:
            own["type"] = self._types(own["type"])
        if "const" in own:
            const = [own.pop("const")]
            own["enum"] = self._common_values(own.get("enum", const), const)
        if not all(isinstance(key, str) for key in own.get("required", ())):
            raise SchemaError("The value of required is invalid.")
        return own

    def _types(self, given: str | list[Any]) -> set[str]:
        names = [given] if isinstance(given, str) else given
        if not all(name in TYPES for name in names):
            self.pass_over(f"{json.dumps(given)} is no type.")
            return set(TYPES)
        return {*names, "integer"} if "number" in names else set(names)

    def _resolve(self, reference: str) -> Any:
        document, *path = reference.split("/")
        target: Any = self.root if document == "#" else None
        for part in path:
            key = unquote(part).replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise SchemaError(f"The reference {reference} leads to nothing in the schema.")
        return target

    def _merge(self, left: Json, right: Json) -> Json:
        """A schema for the values that both allow."""
        self._step(items=_size(left) + _size(right))
        merged = left | right
        for keyword in left.keys() & right.keys():
            if left[keyword] != right[keyword] or keyword == "enum":
                merged[keyword] = self._merge_keyword(keyword, left[keyword], right[keyword])
        if "properties" in merged:
            merged["properties"] = {
                key: _both(property_schema(left, key), property_schema(right, key))
                for key in left.get("properties", {}) | right.get("properties", {})
            }
        for some, rest in (("prefixItems", "items"), ("patternProperties", "additionalProperties")):
            if any(some in one and rest in other for one, other in ((left, right), (right, left))):
                self.pass_over(f"Write {some} and {rest} in one schema.")
        return merged

    def _merge_keyword(self, keyword: str, left: Any, right: Any) -> Any:
        if keyword == "type":
            return left & right
        if keyword == "enum":
            return self._common_values(left, right)
        if keyword == "required":
            return left + right
        if keyword in LOWER_BOUNDS:
            return max(left, right)
        if keyword in UPPER_BOUNDS:
            return min(left, right)
        if keyword in ("items", "additionalProperties"):
            return _both(left, right)
        if keyword != "properties":  # `_merge` does those.
            self.pass_over(f"A value may have only one {keyword}.")
        return left

    def _common_values(self, left: list[Any], right: list[Any]) -> list[Any]:
        """Compared as JSON, since Python takes true for 1."""
        lefts, rights = ({json.dumps(value, sort_keys=True): value for value in side} for side in (left, right))
        self._step(items=sum(map(len, [*lefts, *rights])))
        return [value for text, value in lefts.items() if text in rights]

    def _split_by_type(self, flat: Json) -> Iterator[Json]:
        types = flat.get("type", TYPES)
        if "enum" not in flat:
            for name in TYPES:
                is_covered = name == "integer" and "number" in types
                if name in types and not is_covered and _has_room(flat, name):
                    yield flat | {"type": name}
            return
        for name in TYPES:
            values = [value for value in flat["enum"] if type_of(value) == name] if name in types else []
            if name in ("array", "object"):
                others = {keyword: value for keyword, value in flat.items() if keyword != "enum"}
                yield from (self._merge(others, _spelled_out(value)) | {"type": name} for value in values)
            elif values:
                yield flat | {"type": name, "enum": values}

    def _check_exclusive(self, branches: list[Any], depth: int) -> None:
        unions = [self._alternatives(branch, depth) for branch in branches]
        for left, right in itertools.combinations(unions, 2):
            if not self._are_disjoint(left, right, depth):
                raise SchemaError("The branches of a oneOf may overlap. Write anyOf.")

    def _are_disjoint(self, lefts: list[Json], rights: list[Json], depth: int) -> bool:
        """Whether their types, their values or their tags tell them apart."""
        for left, right in itertools.product(lefts, rights):
            self._step(depth)
            if left["type"] != right["type"] and {left["type"], right["type"]} != {"number", "integer"}:
                continue
            if "enum" in left and "enum" in right and not self._common_values(left["enum"], right["enum"]):
                continue
            if left["type"] != "object" or not self._have_tag(left, right, depth + 1):
                return False
        return True

    def _have_tag(self, left: Json, right: Json, depth: int) -> bool:
        for key in [*left.get("required", ()), *right.get("required", ())]:
            lefts, rights = (self._alternatives(property_schema(side, key), depth) for side in (left, right))
            are_scalars = all(option["type"] != "object" for option in lefts)
            if are_scalars and self._are_disjoint(lefts, rights, depth):
                return True
        return False


ANY_VALUE: list[Json] = [{"type": name} for name in TYPES if name != "integer"]


class ArgumentTypes:
    """The types that a tool's schema allows for each argument: all, where it says nothing."""

    def __init__(self, parameters: Json) -> None:
        reader = SchemaReader(parameters, is_strict=False)
        declared: dict[str, list[Any]] = {}
        undeclared = []
        for option in reader.alternatives(reader.root):
            for key, schema in option.get("properties", {}).items():
                declared.setdefault(key, []).append(schema)
            undeclared += [*option.get("patternProperties", {}).values(), option.get("additionalProperties", True)]

        def types(schemas: list[Any]) -> set[str]:
            return {option["type"] for option in reader.alternatives({"anyOf": schemas}) or ANY_VALUE}

        self._undeclared = types(undeclared)
        self._declared = {key: types(schemas) for key, schemas in declared.items()}

    def of(self, key: str | None) -> set[str]:
        """None stands for any key that is not declared."""
        return self._undeclared if key is None else self._declared.get(key, self._undeclared)


def property_schema(schema: Json, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


def type_of(value: Any) -> str:
    names = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _both(left: Any, right: Any) -> Any:
    if left is True:
        return right
    return left if right is True else {"allOf": [left, right]}


def _size(schema: Any) -> int:
    if not isinstance(schema, dict):
        return 0
    return sum(len(value) if isinstance(value, list | dict) else 1 for value in schema.values())


def _has_room(schema: Json, type_name: str) -> bool:
    measure = {"string": "Length", "array": "Items"}.get(type_name)
    if not measure or f"max{measure}" not in schema:
        return True
    return max(schema.get(f"min{measure}", 0), 0) <= schema[f"max{measure}"]


def _spelled_out(value: list[Any] | Json) -> Json:
    """The schema that allows only this value."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "maxItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
