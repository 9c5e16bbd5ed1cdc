"""Bodies drawn from a JSON schema, and ways to spoil them."""

import copy
import json
import math

NUMBERS = [0, 1, 2, 5, -1, 0.5, 1e-40, 299, 300, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e308, math.nan, math.inf]
TEXTS = ["a", "f", "5", "", " ", "ñ語🦊", "\0", "\n", "<s>", "<|end|>", "<think>", "<tool_call>", "{{ 1 }}", "{}", "(["]
ODD = [*NUMBERS, *TEXTS, "\ud800", "\udc00a", "z" * 2000, None, True, False, [], {}, [[]], [None], [{}], {"": {}}]
SCHEMAS = [{}, {"type": "object"}, {"enum": []}, {"$ref": "#"}, {"type": 5}, {"required": 1}, {"const": math.inf}]
KEYS = ["5", "300", "type", "text", "name", "properties", "messages", "tools", "bos_token", "enable_thinking", "self"]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-32", "latin-1"]


def draw(rng, schema, definitions):
    """A value that mostly follows the schema, and often lies on one of its edges."""
    if "$ref" in schema:
        return draw(rng, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return draw(rng, rng.choice(options), definitions)
    if options := schema.get("enum"):
        return rng.choice(options)
    if "const" in schema:
        return schema["const"]
    match schema.get("type"):
        case "object" if fields := schema.get("properties"):
            chance, required = min(0.5, 3 / len(fields)), schema.get("required", ())
            chosen = [name for name in fields if name in required or rng.random() < chance]
            return {name: draw(rng, fields[name], definitions) for name in chosen}
        case "object" if isinstance(values := schema.get("additionalProperties"), dict):
            return {rng.choice(KEYS[:3]): draw(rng, values, definitions)}
        case "object":
            return rng.choice([rng.choice(SCHEMAS), {rng.choice(KEYS): rng.choice(ODD)}])
        case "array":
            return [draw(rng, schema["items"], definitions) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        case "integer" | "number":
            edges = [schema[key] for key in ("minimum", "maximum", "exclusiveMaximum") if key in schema]
            return rng.choice(rng.choice([[1, 2], [1, 2], edges or NUMBERS, NUMBERS]))
        case "string":
            return rng.choice(rng.choice([TEXTS[:2], TEXTS]))
        case "boolean":
            return rng.random() < 0.5
    return None if schema.get("type") == "null" else rng.choice(rng.choice([TEXTS, ODD]))


def _places(value):
    """Each container within a value, with each of its keys or indices."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from _places(value[key])


def mutate(rng, body):
    """One part is dropped, replaced, wrapped, or given a neighbour."""
    whole = [copy.deepcopy(body)]
    holder, key = rng.choice(list(_places(whole)))
    match rng.randrange(5):
        case 0 if holder is not whole:
            del holder[key]
        case 1:
            holder[key] = [holder[key]] * rng.randint(1, 2)
        case 2 if isinstance(holder, dict):
            holder[rng.choice(KEYS + TEXTS)] = rng.choice(ODD)
        case _:
            holder[key] = rng.choice(ODD)
    return whole[0]


def serialize(rng, body):
    """Now and then in another encoding, cut short, or with a wrong byte."""
    text = json.dumps(body, ensure_ascii=rng.random() < 0.5)
    data = text.encode(errors="surrogatepass")
    at = rng.randrange(len(data))
    spoiled = [text.encode(rng.choice(ENCODINGS), "replace"), data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :]]
    return rng.choice(spoiled) if rng.random() < 0.1 else data
