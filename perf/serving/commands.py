"""The `serving`, `summary` and `report` commands."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from perf import options, tables
from perf.errors import BenchmarkError
from perf.model import Model
from perf.prose import LABELS
from perf.serving import engines, report
from perf.serving.engines import EngineSpec
from perf.serving.records import Case, History, Scenario
from perf.serving.run import measure
from perf.serving.scenarios import SHORT_PROMPT_TOKENS, TURNS
from perf.serving.standings import at_best, standings
from perf.serving.summary import summarise

MOST_CLIENTS = len(LABELS) - 1  # the warm-up takes a label too
VOICE_SYSTEM_TOKENS = 64
TASK_REPLY_TOKENS = 192


def _engine_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Engines", show_default=False)


def _work_option(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Work", **limits)


def serving(
    model: options.ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the run.")],
    llama_server: Annotated[Path | None, _engine_option("PATH", "llama.cpp's server.")] = None,
    ik_server: Annotated[Path | None, _engine_option("PATH", "ik_llama.cpp's server, with and without -rtr.")] = None,
    server: Annotated[
        list[str] | None, _engine_option("NAME=COMMAND", "Another server; see docs/benchmarks.md.")
    ] = None,
    flags: Annotated[list[str] | None, _engine_option("NAME=FLAGS", "More flags for an engine.")] = None,
    variant: Annotated[list[str] | None, _engine_option("NAME=FLAGS", "That engine again, with these flags.")] = None,
    model_for: Annotated[list[str] | None, _engine_option("NAME=MODEL", "Another file for one engine.")] = None,
    without: Annotated[list[str] | None, _engine_option("NAME", "Leave an engine out.")] = None,
    scenarios: Annotated[str, _work_option(f"Some of {', '.join(get_args(Scenario))}.")] = "single,clients,voice,idle",
    prompt_tokens: Annotated[str, _work_option("The long prompt's length, or several.")] = "2000",
    reply_tokens: Annotated[int, _work_option("Each reply's length.", min=2, max=options.LARGEST_NUMBER)] = 64,
    clients: Annotated[str, _work_option("How many send at once, or several counts.")] = "16",
    agent_tokens: Annotated[
        int, _work_option("The agent's system prompt.", min=32, max=options.LARGEST_NUMBER)
    ] = 11600,
    history: Annotated[str, _work_option(f"Some of {', '.join(get_args(History))}.")] = "verbatim,reformatted",
    cold_turns: Annotated[int, _work_option("How many of the last turns to run cold.", min=0, max=TURNS)] = TURNS,
    rehearse: Annotated[bool, _work_option("Run single and clients once untimed in each launch.")] = False,
    request_fields: Annotated[str, _work_option("A JSON object to add to each request.")] = "{}",
    rounds: Annotated[int, _work_option("Even rounds run the engines in reverse.", min=1, max=100)] = 2,
    pause: Annotated[float, _work_option("Seconds of rest before each engine's turn.", min=0, max=3600)] = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Compare Pillion and other OpenAI-compatible servers, from a client's side."""
    lengths = options.numbers(prompt_tokens, "--prompt-tokens", least=4)
    histories = options.choices(history, "--history", get_args(History))
    counts = options.numbers(clients, "--clients", most=MOST_CLIENTS // (1 + rehearse))
    sizes: dict[Scenario, list[Case]] = {
        "single": [Case("single", length, reply_tokens, rehearsed=rehearse) for length in lengths],
        "clients": [Case("clients", SHORT_PROMPT_TOKENS, reply_tokens, count, rehearsed=rehearse) for count in counts],
        "voice": [Case("voice", VOICE_SYSTEM_TOKENS, reply_tokens, history=each) for each in histories],
        "agent": [Case("agent", agent_tokens, reply_tokens, history=each) for each in histories],
        "restart": [Case("restart", agent_tokens, reply_tokens)],
        "overtake": [Case("overtake", max(lengths), reply_tokens, clients=2)],
        "tasks": [Case("tasks", 0, TASK_REPLY_TOKENS)],
        "idle": [Case("idle", max(lengths), 0)],
    }
    cases = [case for name in options.choices(scenarios, "--scenarios", list(sizes)) for case in sizes[name]]
    fields = _json_object(request_fields)

    weights = Model(model)
    chosen = [engines.pillion(weights)]
    if llama_server:
        chosen.append(engines.llama_cpp(llama_server, weights))
    if ik_server:
        chosen += engines.ik_llama_cpp(ik_server, weights)
    chosen += [engines.other_server(name, command, weights) for name, command in _pairs(server, "--server")]
    chosen = _adjusted(chosen, flags, model_for, variant, without)

    def tell(line: str) -> None:
        typer.echo(line, err=as_json)

    measure(
        chosen,
        cases,
        out,
        rounds=rounds,
        threads=threads,
        pause=pause,
        cold_turns=cold_turns,
        request_fields=fields,
        report=tell,
    )
    summary(out, as_json)


def summary(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")], as_json: options.Json = False
) -> None:
    """Compute a run's tables, summary.json and plots again, from its folder alone."""
    from perf.serving.plots import plot_run

    result = summarise(folder)
    if as_json:
        options.print_json(result)
    else:
        tables.show(report.tables(result))
    (folder / "summary.json").write_bytes(options.to_json(result) + b"\n")
    plot_run(result, folder)
    if result.failures:
        raise BenchmarkError(f"{len(result.failures)} of the measurements gave no figure; first, {result.failures[0]}")


def markdown(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    details: Annotated[bool, typer.Option(help="Add each run's other tables to its comparison.")] = False,
    best: Annotated[bool, typer.Option(help="One table of rates, with each peer at its fastest variant.")] = False,
    plot: options.Plot = None,
) -> None:
    """Print Markdown tables of one or more runs, and draw their rates in one picture."""
    from perf.serving.plots import plot_rates

    summaries = [summarise(folder) for folder in folders]
    if best:
        summaries = [at_best(each) for each in summaries]
        typer.echo(tables.markdown([standings(summaries)]))
    elif details:
        typer.echo(tables.markdown(table for each in summaries for table in report.tables(each)))
    else:
        headlines = [table for each in summaries for table in report.headline(each)]
        typer.echo(tables.markdown([*headlines, report.setup(summaries)]))
    if plot:
        plot_rates(summaries, plot)


def _adjusted(
    chosen: list[EngineSpec],
    flags: list[str] | None,
    models: list[str] | None,
    variants: list[str] | None,
    without: list[str] | None,
) -> list[EngineSpec]:
    by_name = {engine.name: engine for engine in chosen}
    if len(by_name) < len(chosen):
        raise BenchmarkError("each engine needs a name of its own")

    def named(name: str) -> EngineSpec:
        if name not in by_name:
            raise BenchmarkError(f"no engine is named {name!r}; this run has {', '.join(by_name)}")
        return by_name[name]

    for name, text in _pairs(flags, "--flags"):
        by_name[name] = named(name).with_flags(text)
    for name, text in _pairs(models, "--model-for"):
        by_name[name] = replace(named(name), model=Model(text))
    for name, text in _pairs(variants, "--variant"):
        added = named(name).variant(text)
        by_name[added.name] = added
    for name in without or ():
        del by_name[named(name).name]
    if not by_name:
        raise BenchmarkError("a run needs at least one engine")
    return list(by_name.values())


def _pairs(values: list[str] | None, option: str) -> Iterator[tuple[str, str]]:
    for text in values or ():
        name, _, value = text.partition("=")
        if not name or not value.strip():
            raise BenchmarkError(f"{option} takes NAME=VALUE, not {text!r}")
        yield name, value


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BenchmarkError(f"--request-fields takes a JSON object, not {text!r}")
    return value
