import re

import pytest

from pillion.api.dialects.lark_patterns import lark_to_regex
from pillion.engine import RequestError

EDITS = r"""
// Edits to files.
start: "** Begin" LF edit+ "** End" LF?
?edit: "Add " PATH LF line~1..2 -> addition
     | "drop "i PATH [" (" INT ")"] LF
line: ("+" | "-") /[^\n]{0,2}/ LF
PATH.2: /[a-c]\/[a-c]/

%import common.LF
%import common.INT
"""


@pytest.mark.parametrize(
    ("edits", "fits"),
    [
        ("Add a/b\n+x\n-\nDROP c/c (12)\ndrop a/a\n", True),
        ("", False),
        ("Add a/b\n", False),
        ("Add a/b\n+\n+\n+\n", False),
        ("add a/b\n+\n", False),
        ("drop a/b 12\n", False),
    ],
)
def test_the_pattern_takes_what_the_grammar_takes(edits, fits):
    assert bool(re.fullmatch(lark_to_regex(EDITS, "format"), f"** Begin\n{edits}** End")) == fits


def test_random_weights_keep_to_a_custom_tools_grammar(openai_client):
    tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark"}}
    tool["format"]["definition"] = EDITS.replace("edit+", "edit").replace("INT", "DIGIT")
    choice = {"tool_choice": {"type": "custom", "name": "edit"}, "reasoning": {"effort": "none"}}
    [call] = openai_client.responses.create(model="any", input="Hello", tools=[tool], **choice).output
    assert re.fullmatch(lark_to_regex(EDITS, "format"), call.input)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: "(" start ")" | "x"', "recursive"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2000)), "64 rules deep"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "x"', "65,536"),
        ('start: "a"\n%ignore " "', "%ignore"),
        ("%import common.ABSENT", "ABSENT"),
        ("start: absent", "absent"),
        (r'start: "\q"', "escape"),
    ],
    ids=range(7),
)
def test_what_no_pattern_can_hold_is_refused_by_name(grammar, words):
    with pytest.raises(RequestError, match=words):
        lark_to_regex(grammar, "format")
