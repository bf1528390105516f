"""Checks the shape that a request demands of its answer."""

import re

from pillion.engine.options import Constraint
from pillion.engine.text.sandbox import Sandbox
from pillion.engine.text.schema import check_schema
from pillion.engine.text.validation import JsonCopier, require

MAX_CONSTRAINT = 256 << 10
FIELD = "constraint"
_LARK_START = re.compile(r"^[ \t]*start[ \t]*:(?!:=)", re.MULTILINE)


def checked_constraint(constraint: Constraint, sandbox: Sandbox) -> Constraint:
    """The same constraint, as a JSON schema or as a grammar in Lark."""
    definition = JsonCopier().copy(constraint.definition, FIELD)
    require(len(str(definition)) <= MAX_CONSTRAINT, FIELD, f"at most {MAX_CONSTRAINT:,} characters long")
    if constraint.kind == "json_schema":
        check_schema(definition, FIELD)
        return Constraint("json_schema", definition)
    require(constraint.kind in ("regex", "grammar"), FIELD, "of the kind json_schema, regex or grammar")
    require(isinstance(definition, str), FIELD, f"text for a {constraint.kind}")
    if constraint.kind == "regex":
        from llguidance import regex_to_lark

        return Constraint("grammar", f"start: /{regex_to_lark(definition)}/")
    definition = definition.removeprefix("\ufeff").replace("\r\n", "\n")
    return Constraint("grammar", definition if _LARK_START.search(definition) else sandbox.to_lark(definition, FIELD))
