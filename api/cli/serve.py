"""`pillion serve`: the HTTP server's options and its life, from binding the port to draining."""

import logging
import secrets
import signal
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from click import Option

from pillion.api.cli.llama_flags import IGNORED, WholeFlags, translated
from pillion.api.cli.loading import load_engine
from pillion.api.cli.options import ENGINE, PARALLEL, REPLIES, file_text, from_flags
from pillion.api.cli.terminal import note
from pillion.engine import Conversation, Options, PillionError, Settings

if TYPE_CHECKING:
    from pillion.engine import Engine

DRAIN_SECONDS = 30
MAX_QUEUE = 1024  # each waiting request holds a thread

SERVING = (
    Option(["--model", "-m", "--hf-repo", "-hf", "-hfr"], metavar="MODEL", help="MODEL, as an option."),
    Option(["--hf-file", "-hff"], hidden=True),
    Option(["--alias", "-a"], help="The model's name in replies."),
    Option(["--host"], default="127.0.0.1", help="The address to listen on. Any but loopback needs a key."),
    Option(["--port"], type=click.IntRange(0, 65535), default=8080, metavar="PORT", help="0 picks a free one."),
    Option(
        ["--api-key"],
        metavar="KEY",
        # A server that had a key must not lose it by the change of command.
        envvar=["PILLION_API_KEY", "LLAMA_API_KEY"],
        help="The key that clients must send, or several with commas between.",
    ),
    Option(
        ["--api-key-file"],
        type=click.File(encoding="utf-8-sig"),
        envvar=["PILLION_API_KEY_FILE", "LLAMA_ARG_API_KEY_FILE"],
        callback=file_text,
        help="A file with a key on each line.",
    ),
    Option(["--allow-host"], metavar="NAME", multiple=True, help="Another name that clients call this server by."),
    Option(["--allow-origin"], metavar="ORIGIN", multiple=True, help="A web origin whose pages may call this server."),
    PARALLEL,
    Option(
        ["--queue"],
        type=click.IntRange(0, MAX_QUEUE),
        metavar="INTEGER",
        default=Settings.queue,
        help="Requests that may wait; more get a 429.",
    ),
)
SNAPSHOTS = (
    Option(
        ["--state-dir", "--slot-save-path"],
        type=click.Path(file_okay=False),
        help="Where snapshots go; the user's state folder by default.",
    ),
    Option(["--auto-snapshots/--no-auto-snapshots"], default=True, help="Keep valuable prompts on disk."),
    Option(["--state-size"], metavar="SIZE", default=Settings.state_size, help="Cap on automatic snapshots."),
    Option(["--state-days"], type=float, default=Settings.state_days, help="When unused automatic snapshots expire."),
    Option(
        ["--state-daily-writes"], metavar="SIZE", default=Settings.state_daily_writes, help="Cap on a day's writes."
    ),
    Option(["--snapshot-quota"], metavar="SIZE", default=Settings.snapshot_quota, help="Cap on named snapshots."),
)


@click.command(cls=WholeFlags, params=[*SERVING, *ENGINE, *SNAPSHOTS, *REPLIES, *IGNORED])
@click.argument("model_argument", metavar="MODEL", required=False)
def serve(model_argument: str | None, model: str | None, host: str, port: int, **flags: Any) -> None:
    """Serve the HTTP APIs and a chat page.

    It speaks the OpenAI, Anthropic and llama-server APIs. The options for sampling and thinking are the defaults
    for requests that do not set them.
    """
    from pillion.api.server.app import create_app
    from pillion.api.server.guards import Guards
    from pillion.api.server.listener import Listener, is_exposed, listen, url_of
    from pillion.api.wire.service import Service

    if not (model := model_argument or model):
        raise click.UsageError("Missing argument 'MODEL'.")
    if flags["hf_file"]:
        model = f"{model.partition(':')[0]}:{flags['hf_file']}"
    flags = translated(flags)
    settings = from_flags(Settings, flags)
    service = Service(flags["alias"], from_flags(Options, flags), from_flags(Conversation, flags, messages=()))
    with listen(host, port) as listening:
        exposed = is_exposed(listening)
        keys = _keys(flags["api_key"], flags["api_key_file"], exposed)
        guards = Guards(keys, [host, *flags["allow_host"]], flags["allow_origin"], exposed)
        _start_log()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with Listener(create_app(service, guards), listening, guards, settings):
            note(f"Listening on {url_of(listening)}")
            with load_engine(model, settings) as engine:
                _try_template(engine, service.default_conversation)
                engine.warm_up()
                service.loaded = engine
                _serve_until_interrupted(engine)


def _try_template(engine: Engine, defaults: Conversation) -> None:
    """Shows a broken template at the start, and spares the first request the probing of a sound one."""
    try:
        engine.count_tokens(replace(defaults, messages=[{"role": "user", "content": "Hello"}]))
    except PillionError as error:
        note(f"Chat requests are likely to fail: {error}")


def _keys(listed: str | None, file: str | None, exposed: bool) -> list[str]:
    lines = [line for line in (file or "").splitlines() if not line.startswith("#")]
    keys = [key.strip() for key in [*(listed or "").split(","), *lines] if key.strip()]
    if not keys and (listed, file) != (None, None):
        raise click.UsageError(f"{'--api-key' if file is None else '--api-key-file'} has no key")
    if exposed and not keys:
        keys = [secrets.token_urlsafe(24)]
        note("This address is open to the network, so clients need a key. --api-key sets your own.")
        note(f"API key: {keys[0]}")
    return keys


def _start_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pillion").setLevel(logging.INFO)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)


def _serve_until_interrupted(engine: Engine) -> None:
    status = engine.status()
    with suppress(KeyboardInterrupt):
        note(f"Ready: {engine.name} on {status.backend}; {status.context} tokens a request, {status.parallel} at once")
        while True:
            time.sleep(3600)  # unlike a wait on a lock, Ctrl-C ends a sleep on Windows too
    with suppress(KeyboardInterrupt):
        note(f"Stopping: replies under way get {DRAIN_SECONDS} s to finish; a second signal cuts them off")
        engine.drain(DRAIN_SECONDS)
