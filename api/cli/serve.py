"""`pillion serve`: the HTTP server's options and its life, from binding the port to draining."""

import logging
import secrets
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pillion.api.cli.options import MODEL_HELP, ChatFlags, EngineFlags, ReplyFlags, load_engine
from pillion.api.cli.terminal import note
from pillion.engine import SettingError, Settings

if TYPE_CHECKING:
    from pillion.engine import Engine

DRAIN_SECONDS = 30

access_option = partial(typer.Option, rich_help_panel="Access")
state_option = partial(typer.Option, rich_help_panel="Snapshots")
ignored_option = partial(typer.Option, hidden=True, allow_from_autoenv=False)


@dataclass(frozen=True)
class AccessFlags:
    host: Annotated[str, access_option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1"
    port: Annotated[int, access_option(min=0, max=65535, help="0 picks a free one.")] = 8080
    api_key: Annotated[
        str | None, access_option(metavar="KEY", help="The key that clients must send, or several with commas between.")
    ] = None
    allow_host: Annotated[
        list[str] | None, access_option(metavar="NAME", help="Another name that clients call this server by, or *.")
    ] = None
    allow_origin: Annotated[
        list[str] | None, access_option(metavar="ORIGIN", help="A web origin whose pages may call this server, or *.")
    ] = None

    def keys(self, exposed: bool) -> list[str]:
        keys = [key.strip() for key in (self.api_key or "").split(",") if key.strip()]
        if self.api_key is not None and not keys:
            raise SettingError("--api-key is empty")
        if exposed and not keys:
            keys = [secrets.token_urlsafe(24)]
            note(f"{self.host} is open to the network, so clients need a key (--api-key sets your own).")
            note(f"API key: {keys[0]}")
        return keys


@dataclass(frozen=True)
class StateFlags:
    state_dir: Annotated[
        Path | None,
        state_option("--state-dir", "--slot-save-path", show_default="the user's state folder", help="Where they go."),
    ] = None
    auto_snapshots: Annotated[bool, state_option(help="Keep valuable prompts on disk, for a warm restart.")] = True
    state_size: Annotated[str, state_option(metavar="SIZE", help="Cap on automatic ones.")] = str(Settings.state_size)
    state_days: Annotated[float, state_option(help="When unused automatic ones expire.")] = Settings.state_days
    state_daily_writes: Annotated[str, state_option(metavar="SIZE", help="Cap on automatic writes in a day.")] = str(
        Settings.state_daily_writes
    )
    snapshot_quota: Annotated[str, state_option(metavar="SIZE", help="Cap on named ones.")] = str(
        Settings.snapshot_quota
    )


@dataclass(frozen=True)
class IgnoredFlags:
    """llama-server's flags for what Pillion always does or decides by itself. A copied command line still works."""

    n_gpu_layers: Annotated[str | None, ignored_option("--n-gpu-layers", "--gpu-layers", "-ngl")] = None
    flash_attn: Annotated[str | None, ignored_option("--flash-attn", "-fa")] = None
    batch_size: Annotated[str | None, ignored_option("--batch-size", "-b")] = None
    ubatch_size: Annotated[str | None, ignored_option("--ubatch-size", "-ub")] = None
    threads_batch: Annotated[str | None, ignored_option("--threads-batch", "-tb")] = None
    cache_type_v: Annotated[str | None, ignored_option("--cache-type-v", "-ctv")] = None
    cache_reuse: Annotated[str | None, ignored_option("--cache-reuse")] = None
    jinja: Annotated[bool, ignored_option("--jinja")] = False
    metrics: Annotated[bool, ignored_option("--metrics")] = False
    slots: Annotated[bool, ignored_option("--slots")] = False
    cont_batching: Annotated[bool, ignored_option("--cont-batching", "-cb")] = False
    mlock: Annotated[bool, ignored_option("--mlock")] = False
    no_mmap: Annotated[bool, ignored_option("--no-mmap")] = False

    def report(self) -> None:
        if given := [f"--{name.replace('_', '-')}" for name, value in asdict(self).items() if value]:
            note(f"These llama-server flags have no effect here: {', '.join(given)}")


def serve(
    model_argument: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", "--hf-repo", "-hf", metavar="MODEL", help="MODEL, as an option.")
    ] = None,
    alias: Annotated[str | None, typer.Option("--alias", "-a", help="The model's name in replies.")] = None,
    parallel: Annotated[int, typer.Option("--parallel", "-np", help="Requests that run at once.")] = Settings.parallel,
    queue: Annotated[int, typer.Option(help="Requests that may wait; more get a 429.")] = Settings.queue,
    *,
    access: AccessFlags,
    engine_flags: EngineFlags,
    state_flags: StateFlags,
    reply_flags: ReplyFlags,
    chat_flags: ChatFlags,
    ignored: IgnoredFlags,
) -> None:
    """Serve the OpenAI, Anthropic and llama-server APIs, and a chat page."""
    from pillion.api.server.app import create_app
    from pillion.api.server.guards import Guards
    from pillion.api.server.listener import Listener, is_exposed, listen, url_of
    from pillion.api.wire.service import Service

    if not (model := model_argument or model):
        raise SettingError("name the model to serve: pillion serve MODEL")
    parallel = Settings.parallel if parallel == -1 else parallel
    settings = engine_flags.settings(parallel=parallel, queue=queue, **asdict(state_flags))
    service = Service(alias, reply_flags.options(), chat_flags.defaults())
    ignored.report()
    listening = listen(access.host, access.port)
    exposed = is_exposed(listening)
    guards = Guards(access.keys(exposed), [access.host, *(access.allow_host or ())], access.allow_origin or (), exposed)
    _start_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Listener(create_app(service, guards), listening, guards, settings):
        note(f"Listening on {url_of(listening)}")
        with load_engine(model, settings) as engine:
            service.loaded = engine
            _serve_until_interrupted(engine)


def _start_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pillion").setLevel(logging.INFO)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)


def _serve_until_interrupted(engine: "Engine") -> None:
    status = engine.status()
    with suppress(KeyboardInterrupt):
        note(f"Ready: {engine.name} on {status.backend}; {status.context} tokens a request, {status.parallel} at once")
        while True:
            time.sleep(3600)  # unlike a wait on a lock, Ctrl-C ends a sleep on Windows too
    with suppress(KeyboardInterrupt):
        note(f"Stopping: replies under way get {DRAIN_SECONDS} s to finish; a second signal cuts them off")
        engine.drain(DRAIN_SECONDS)
