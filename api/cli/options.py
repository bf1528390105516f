"""The options that several commands take, each declared once. Second spellings are llama-server's."""

import gc
import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pillion.api.cli.terminal import progress_display
from pillion.engine import Conversation, Options, SettingError, Settings

if TYPE_CHECKING:
    from pillion.engine import Engine

MODEL_HELP = "A GGUF file, a hub name such as owner/repo:Q4_K_M, or a safetensors folder."

engine_option = partial(typer.Option, rich_help_panel="Engine")
reply_option = partial(typer.Option, rich_help_panel="Replies")

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", envvar="PILLION_JSON", help="Print JSON.")]
CacheType = Annotated[Literal["f16", "q8_0"], engine_option("--cache-type", "-ctk", help="Precision of the KV cache.")]


@dataclass(frozen=True)
class EngineFlags:
    threads: Annotated[
        int | None, engine_option("--threads", "-t", show_default="one per core", help="CPU threads.")
    ] = None
    context: Annotated[
        int | None,
        engine_option(
            "--context", "--ctx-size", "-c", show_default="what fits, up to 32768", help="Tokens per request."
        ),
    ] = None
    memory: Annotated[
        str | None, engine_option(metavar="SIZE", help="One budget for weights, cache and workspace, such as 8g.")
    ] = None
    device: Annotated[str, engine_option(metavar="auto|cpu|vulkan[:N]", help="Where the model runs.")] = Settings.device
    cache_type: CacheType = Settings.cache_type
    chat_template_file: Annotated[
        Path | None, engine_option(exists=True, dir_okay=False, help="A Jinja chat template, in place of the model's.")
    ] = None

    def settings(self, **others: Any) -> Settings:
        template = self.chat_template_file
        return Settings(
            # llama-server spells "choose for me" as `-t -1` and `-c 0`.
            threads=None if self.threads == -1 else self.threads,
            context=self.context or None,
            memory=self.memory,
            device=self.device,
            cache_type=self.cache_type,
            chat_template=template.read_text(encoding="utf-8-sig", errors="replace") if template else None,
            **others,
        )


@dataclass(frozen=True)
class ReplyFlags:
    """How `run` answers, and how `serve` answers a request that does not say."""

    max_tokens: Annotated[
        int | None, reply_option("--max-tokens", "--n-predict", "-n", min=-1, help="The longest reply.")
    ] = None
    temperature: Annotated[
        float, reply_option("--temperature", "--temp", min=0, help="0 always takes the likeliest token.")
    ] = Options.temperature
    top_k: Annotated[int, reply_option(help="Sample from this many tokens; 0 is all.")] = Options.top_k
    top_p: Annotated[float, reply_option(min=0, max=1, help="Sample from this much probability.")] = Options.top_p
    min_p: Annotated[float, reply_option(min=0, max=1, help="Skip tokens below this share of the likeliest.")] = (
        Options.min_p
    )
    repeat_penalty: Annotated[float, reply_option(help="Above 1 discourages recent tokens.")] = Options.repeat_penalty
    presence_penalty: Annotated[float, reply_option(help="Above 0 discourages tokens already used.")] = (
        Options.presence_penalty
    )
    seed: Annotated[int | None, reply_option(help="Makes sampling repeatable.")] = None

    def options(self) -> Options:
        given = asdict(self)
        for name in ("max_tokens", "seed"):
            if given[name] == -1:  # llama-server's "none"
                del given[name]
        return Options(**given)


@dataclass(frozen=True)
class ChatFlags:
    thinking: Annotated[
        Literal["auto", "on", "off"],
        reply_option(
            "--thinking", "--reasoning", help="Whether a reasoning model thinks; auto leaves it to the model."
        ),
    ] = "auto"
    thinking_budget: Annotated[
        int | None, reply_option("--thinking-budget", "--reasoning-budget", min=-1, help="The most tokens of thinking.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, reply_option(metavar="JSON", help="Variables for the chat template.")
    ] = None

    def defaults(self) -> Conversation:
        """A conversation with these settings and no messages yet."""
        off = self.thinking == "off" or self.thinking_budget == 0
        return Conversation(
            (),
            thinking=False if off else True if self.thinking == "on" else None,
            thinking_budget=self.thinking_budget if (self.thinking_budget or 0) > 0 else None,
            template_arguments=self._template_arguments(),
        )

    def _template_arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.chat_template_kwargs or "{}")
        except ValueError as error:
            raise SettingError(f"--chat-template-kwargs is not valid JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise SettingError("--chat-template-kwargs must be a JSON object")
        return arguments


def load_engine(model: str, settings: Settings) -> "Engine":
    from pillion.engine import Engine

    with progress_display() as progress:
        engine = Engine(model, progress=progress, **asdict(settings))
    # What exists now lives as long as the process. Frozen, it adds nothing to later collections, which stall tokens.
    gc.freeze()
    gc.enable()
    return engine
