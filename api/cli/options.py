"""The options that several commands take, each declared once. Second spellings are llama-server's.

An option is named after the field of `Settings`, `Options` or `Conversation` that it sets.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TextIO

from click import BadParameter, Choice, Context, File, IntRange, Option, Parameter, Path

from pillion.api.cli.terminal import as_typed
from pillion.engine import OPTION_RANGES, Conversation, Options, Settings

_LAYER_WORDS = {"auto": None, "-1": None, "all": 1 << 20, "-2": 1 << 20}


def from_flags[Target: (Settings, Options, Conversation)](
    target: type[Target], flags: Mapping[str, Any], **others: Any
) -> Target:
    given = {field.name: flags[field.name] for field in fields(target) if flags.get(field.name) is not None}
    return target(**given, **others)


def unset_at(sentinel: int) -> Callable[[Context, Parameter, int | None], int | None]:
    """llama-server's flags spell "no limit" and "choose for me" as a number."""
    return lambda context, option, value: None if value == sentinel else value


def _sampling(*flags: str, meaning: str) -> Option:
    """Checked here, since under `serve` a bad default would fail every request and not the start."""
    name = flags[0].removeprefix("--").replace("-", "_")
    lowest, highest = OPTION_RANGES[name]

    def checked(context: Context, option: Parameter, value: float) -> float:
        if not lowest <= value <= highest:
            raise BadParameter(f"it must be at least {lowest}" if value < lowest else f"it must be at most {highest}")
        return value

    return Option(flags, default=getattr(Options, name), callback=checked, help=meaning)


def file_text(context: Context, option: Parameter, file: TextIO | None) -> str | None:
    try:
        return file.read() if file else None
    except UnicodeDecodeError:
        raise BadParameter("the file is not UTF-8 text") from None


def _layer_count(context: Context, option: Parameter, text: str | None) -> int | None:
    word = (text or "auto").strip().lower()
    if not (word in _LAYER_WORDS or (word.isdecimal() and len(word) < 10)):
        raise BadParameter("it must be a number of layers, all or auto")
    return _LAYER_WORDS[word] if word in _LAYER_WORDS else int(word)


def _switch(context: Context, option: Parameter, value: str) -> bool | None:
    return None if value == "auto" else value == "on"


def _json_object(context: Context, option: Parameter, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(as_typed(text or "{}"))
    except ValueError as error:
        raise BadParameter(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadParameter("not a JSON object")
    return value


JSON = Option(["as_json", "--json"], is_flag=True, envvar="PILLION_JSON", help="Print JSON.")
CACHE_TYPE = Option(
    ["--cache-type", "--cache-type-k", "-ctk"],
    type=Choice(["f16", "q8_0"]),
    default=Settings.cache_type,
    help="The KV cache's precision.",
)
PARALLEL = Option(
    ["--parallel", "-np"], default=Settings.parallel, callback=unset_at(-1), help="Requests that run at once."
)
ENGINE = (
    Option(
        ["--threads", "-t"], type=int, callback=unset_at(-1), help="CPU threads; by default as many as are fastest."
    ),
    Option(
        ["--context", "--ctx-size", "-c"],
        type=int,
        callback=unset_at(0),
        help="Tokens per request; by default what fits, up to 32768.",
    ),
    Option(["--memory"], metavar="SIZE", help="One budget for weights, cache and workspace, such as 8g."),
    Option(["--device", "-dev"], metavar="auto|cpu|vulkan[:N]", default=Settings.device, help="Where the model runs."),
    Option(
        ["--gpu-memory"], metavar="SIZE", help="The most to take of the GPU's memory; by default most of what is free."
    ),
    Option(
        ["--gpu-layers", "--n-gpu-layers", "-ngl"],
        metavar="N|all|auto",
        callback=_layer_count,
        help="Puts this many layers on the GPU, in place of the planner's choice.",
    ),
    Option(["--plan"], type=Path(dir_okay=False), help="A plan saved by `pillion plan`, in place of the planner's."),
    CACHE_TYPE,
    Option(["--speculation/--no-speculation"], default=Settings.speculation, help="Guess ahead; the text is the same."),
    Option(["--draft", "--model-draft"], metavar="MODEL", help="A small model of the same family that guesses too."),
    Option(
        ["chat_template", "--chat-template-file"],
        type=File(encoding="utf-8-sig"),
        envvar="PILLION_CHAT_TEMPLATE_FILE",
        callback=file_text,
        help="A Jinja chat template, in place of the model's.",
    ),
)
REPLIES = (
    Option(
        ["--max-tokens", "--n-predict", "--predict", "-n"],
        type=IntRange(-1),
        metavar="TOKENS",
        callback=unset_at(-1),
        help="The longest reply.",
    ),
    _sampling("--temperature", "--temp", meaning="0 always takes the likeliest token."),
    _sampling("--top-k", meaning="Sample from this many tokens; 0 is all."),
    _sampling("--top-p", meaning="Sample from this much probability."),
    _sampling("--min-p", meaning="Skip tokens below this share of the likeliest."),
    _sampling("--repeat-penalty", meaning="Above 1 discourages recent tokens."),
    _sampling("--presence-penalty", meaning="Above 0 discourages recent tokens."),
    _sampling("--frequency-penalty", meaning="Above 0 discourages recent tokens, for each use."),
    _sampling("--repeat-last-n", meaning="How many tokens count as recent; -1 is all."),
    Option(["--ignore-eos"], is_flag=True, help="Go on to the longest reply, as a benchmark needs."),
    Option(["--seed", "-s"], type=int, callback=unset_at(-1), help="Makes sampling repeatable."),
    Option(
        ["--thinking", "--reasoning", "-rea"],
        type=Choice(["auto", "on", "off"]),
        default="auto",
        callback=_switch,
        help="Whether a reasoning model thinks.",
    ),
    Option(
        ["--thinking-budget", "--reasoning-budget"],
        type=IntRange(-1),
        metavar="TOKENS",
        callback=unset_at(-1),
        help="The most tokens of thinking.",
    ),
    Option(
        ["template_arguments", "--chat-template-kwargs"],
        metavar="JSON",
        envvar="PILLION_CHAT_TEMPLATE_KWARGS",
        callback=_json_object,
        help="Variables for the chat template.",
    ),
)
