"""A chat template for a file that has none, chosen by the turn markers in its vocabulary."""

import json
from collections.abc import Container

CHATML_END = "<|im_end|>"

# By marker: what precedes and follows a role's name, what ends a turn, and the names of system and assistant.
_CHATML = ("<|im_start|>", "\n", CHATML_END + "\n", "system", "assistant")
_TURNS = {
    "<|turn>": ("<|turn>", "\n", "<turn|>\n", "system", "model"),
    "<start_of_turn>": ("<start_of_turn>", "\n", "<end_of_turn>\n", "user", "model"),
    "<|start_header_id|>": ("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "system", "assistant"),
    "<|start_of_role|>": ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n", "system", "assistant"),
}
_REASONING = {"<think>": "<think>", "<|channel>": "<|channel>thought"}
_TEMPLATE = """\
{%- set before, after, end, system, assistant = SETTINGS -%}
{%- for message in messages -%}
    {{- before + {"system": system, "assistant": assistant}.get(message.role, "user") + after -}}
    {{- message.content + end -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- before + assistant + after -}}
{%- endif -%}
"""


def default_template(specials: Container[str]) -> str:
    settings = next((settings for marker, settings in _TURNS.items() if marker in specials), _CHATML)
    # A syntax is recognised from the template, so the template has to mention it.
    reasoning = next((opener for marker, opener in _REASONING.items() if marker in specials), None)
    note = f"{{#- Reasoning opens with {reasoning} -#}}\n" if reasoning else ""
    return note + _TEMPLATE.replace("SETTINGS", json.dumps(settings))
