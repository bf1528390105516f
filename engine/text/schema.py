"""As much of JSON Schema as it takes to check one, and to give a tool's arguments their types."""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pillion.engine.text.validation import MAX_NESTING, require

Schema = Mapping[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPES = (*_TYPE_NAMES.values(), "null")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ALTERNATIVES = ("anyOf", "oneOf")
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def check_schema(schema: Any, field: str) -> None:
    """Refuses what is not a JSON schema, naming the place. Harmless slips are mended in place."""
    require(isinstance(schema, dict), field, "a JSON schema, which is an object")
    nodes = list(_walk(schema, field))
    places = {id(node) for node, _ in nodes}
    for node, path in nodes:
        names = _listed(node.get("type", []))
        require(all(name in _TYPES for name in names), f"{path}.type", f"among {', '.join(_TYPES)}")
        required = node.get("required", [])
        all_names = isinstance(required, list) and all(isinstance(name, str) for name in required)
        require(all_names, f"{path}.required", "a list of names")
        require(isinstance(node.get("enum", []), list), f"{path}.enum", "a list")
        if "$ref" in node:
            target = _follow(node["$ref"], schema)
            require(target is True or id(target) in places, f"{path}.$ref", "a pointer to a part of this schema")


def enforceable(schema: Schema, *, lenient: bool) -> Schema:
    """A copy without the formats that are mere notes, and whose objects take only the keys that they list.

    A small model would invent more and more keys. Objects that are built from several parts have to stay open.
    `lenient` also drops the patterns that llguidance cannot compile, such as Zod's for an e-mail address.
    """
    schema = deepcopy(schema)
    nodes = [node for node, _ in _walk(schema, "")]
    joining = {"$ref", *_ALTERNATIVES}
    has_parts = any("allOf" in node or ("properties" in node and node.keys() & joining) for node in nodes)
    for node in nodes:
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        if lenient and _LOOK_AROUND.search(str(node.get("pattern"))):
            del node["pattern"]
        if isinstance(items := node.get("items"), dict) and "enum" in items:
            node.pop("uniqueItems", None)  # Home Assistant marks every multiple choice so, and a repeat does no harm
        if not has_parts and node.get("properties") and node["properties"].keys() >= set(node.get("required", ())):
            node.setdefault("additionalProperties", False)
    return schema


def _walk(schema: Any, path: str) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(schema, bool):
        return
    require(isinstance(schema, dict), path, "a JSON schema")
    _mend(schema)
    yield schema, path
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS:
            require(isinstance(value, dict), f"{path}.{keyword}", "an object")
            for name, child in value.items():
                yield from _walk(child, f"{path}.{keyword}.{repr(name)[1:-1]:.80}")
        elif keyword in (*_ALTERNATIVES, "allOf", "prefixItems") or (keyword == "items" and isinstance(value, list)):
            require(isinstance(value, list), f"{path}.{keyword}", "a list")
            for index, child in enumerate(value):
                yield from _walk(child, f"{path}.{keyword}[{index}]")
        elif keyword in ("items", "additionalProperties"):
            yield from _walk(value, f"{path}.{keyword}")


def _mend(schema: dict[str, Any]) -> None:
    """Real tools have these slips, and their meaning is clear."""
    if schema.get("properties", {}) in ([], None):  # how PHP, Lua and Go write an empty object
        schema["properties"] = {}
    if isinstance(schema.get("required"), bool):  # JSON Schema's third draft
        del schema["required"]
    for keyword in [keyword for keyword, value in schema.items() if value is None and keyword != "const"]:
        del schema[keyword]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _follow(pointer: Any, root: Schema) -> Any:
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if _INDEX.fullmatch(step) and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def parse_loosely(text: str) -> Any:
    """The JSON value or Python constant that `text` spells, or else the text itself."""
    if text.strip() in _PYTHON_WORDS:
        return _PYTHON_WORDS[text.strip()]
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except ValueError, RecursionError:
        return text
    return value


class SchemaNode:
    """One place in a checked schema, with references followed."""

    def __init__(self, schema: Any, root: Schema) -> None:
        for _ in range(MAX_NESTING):
            if isinstance(schema, dict) and "$ref" in schema:
                schema = _follow(schema["$ref"], root)
            elif isinstance(schema, dict) and len(schema.get("allOf", ())) == 1 and "type" not in schema:
                schema = schema["allOf"][0]
            else:
                break
        self.schema: Schema = schema if isinstance(schema, dict) else {}
        self._root = root

    @cached_property
    def alternatives(self) -> list[SchemaNode]:
        """The schemas that a union stands for, with the unions inside it opened up."""
        if "type" in self.schema:
            return []
        leaves: list[SchemaNode] = []
        seen, unions = {id(self.schema)}, [self]
        while unions:
            for option in unions.pop()._options():
                node = SchemaNode(option, self._root)
                if id(node.schema) not in seen:
                    seen.add(id(node.schema))
                    (unions if node._options() and "type" not in node.schema else leaves).append(node)
        return leaves

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if any type will do."""
        if "type" in self.schema:
            return frozenset(_listed(self.schema["type"]))
        if self.choices:
            return frozenset(map(_type_name, self.choices))
        each = [alternative.types for alternative in self.alternatives]
        return frozenset().union(*each) if all(each) else frozenset()

    @cached_property
    def members(self) -> dict[str, SchemaNode] | None:
        """The keys that an object may have, or None if it lists none and is open to any."""
        keys = dict.fromkeys((*self.schema.get("properties", ()), *self.schema.get("required", ())))
        is_open = not keys and self.schema.get("additionalProperties") is not False
        return None if is_open else {key: self.member(key) for key in keys}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(self.schema.get("required", ()))

    @property
    def choices(self) -> list[Any]:
        return [self.schema["const"]] if "const" in self.schema else self.schema.get("enum", [])

    @property
    def items(self) -> SchemaNode:
        return SchemaNode(self._only("array").get("items"), self._root)

    def member(self, key: str) -> SchemaNode:
        schema = self._only("object")
        return SchemaNode(schema.get("properties", {}).get(key, schema.get("additionalProperties")), self._root)

    def allows(self, name: str) -> bool:
        return not self.types or name in self.types or (name == "integer" and "number" in self.types)

    def standalone(self) -> Schema:
        """This part as a schema of its own. Its references still point into the whole, which comes along."""
        if '"$ref"' not in json.dumps(self.schema):
            return self.schema
        both = json.dumps({**self.schema, "$defs": {"whole": self._root}})
        return dict(json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/whole')))

    def parse(self, text: str) -> Any:
        """The value of unquoted text."""
        value = parse_loosely(text)
        keeps_text = isinstance(value, str) or not self.allows(_type_name(value))
        return text if keeps_text and self.allows("string") else self.convert(value)

    def convert(self, value: Any) -> Any:
        """Mends a model's usual slips: a number in quotes, or digits without them where the tool wants a string."""
        if not self.allows(_type_name(value)):
            if isinstance(value, str) and self.allows(_type_name(parsed := parse_loosely(value))):
                value = parsed
            elif isinstance(value, float) and value.is_integer() and self.allows("integer"):
                value = int(value)
            elif value is not None and self.allows("string"):
                value = json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict) and self.types:
            return {key: self.member(key).convert(item) for key, item in value.items()}
        if isinstance(value, list) and self.types:
            return list(map(self.items.convert, value))
        return value

    def _options(self) -> list[Any]:
        return [option for keyword in _ALTERNATIVES for option in self.schema.get(keyword, ())]

    def _only(self, name: str) -> Schema:
        """Looks through a union, such as an optional list, in which just one alternative has this type."""
        fitting = [alternative for alternative in self.alternatives if alternative.allows(name)]
        return fitting[0].schema if len(fitting) == 1 else self.schema


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
