"""Whole runs against fake servers. A sleep lasts at least its time, so bounds on times hold under any load."""

import hashlib
import importlib.metadata
import json
import os
import shutil
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import pytest

from perf import load
from perf.errors import BenchmarkError
from perf.model import Model
from perf.serving import commands, engines, report, scenarios, server
from perf.serving.metrics import AGGREGATE, DECODE, FIRST_TOKEN, PREFILL
from perf.serving.records import Case, RunFolder
from perf.serving.run import measure
from perf.serving.summary import summarise
from tests.perf.fake_server import FIRST_TOKEN_SECONDS, TOKEN_SECONDS, shared_length

SINGLE, CLIENTS = Case("single", 200, 24), Case("clients", 16, 24, clients=16)
REPLY_SECONDS = FIRST_TOKEN_SECONDS + 24 * TOKEN_SECONDS


@pytest.fixture
def run(quiet_machine, tmp_path):
    def summary_of(chosen, cases, rounds=1, out=tmp_path / "run", **options):
        measure(chosen, cases, out, rounds=rounds, threads=1, report=print, **options)
        return summarise(out)

    return summary_of


def values(summary, engine):
    return {figure.metric: figure.median for figure in summary.figures if figure.engine == engine}


@pytest.mark.parametrize(("name", "per_event"), [("honest", 1), ("coalesces", 4)])
def test_figures_count_tokens_however_they_are_packed(run, fake, tmp_path, name, per_event):
    summary = run([fake(name)], [SINGLE, CLIENTS])
    figures = values(summary, name)
    _, _, requests = RunFolder(tmp_path / "run").read()
    clients = [request for request in requests if request.role == "client"]
    span = max(each.sent + each.events[-1].seconds for each in clients) - min(each.sent for each in clients)

    assert not summary.failures
    assert figures[FIRST_TOKEN] >= FIRST_TOKEN_SECONDS + per_event * TOKEN_SECONDS
    assert 180 < figures[PREFILL] * figures[FIRST_TOKEN] < 200.001
    assert figures[FIRST_TOKEN] + (24 - per_event) / figures[DECODE] >= REPLY_SECONDS
    assert span >= REPLY_SECONDS
    assert figures[AGGREGATE] == pytest.approx(16 * 24 / span)
    assert any("packs several tokens" in note for note in summary.notes) == (per_event > 1)


def test_every_engine_gets_the_pause_before_its_turn(run, fake, tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr("perf.serving.run.time", SimpleNamespace(sleep=events.append))
    monkeypatch.setitem(scenarios.SCENARIOS, "single", lambda trial: events.append(trial.engine.name))
    summary = run([fake("honest"), fake("coalesces")], [SINGLE], rounds=2, pause=7.5)

    assert events == [7.5, "honest", 7.5, "coalesces", 7.5, "coalesces", 7.5, "honest"]
    assert "a pause of 7.5 s" in report.comparison(summary).notes[0]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("misreports", "it says 24 tokens, but 12 events held 12"),
        ("cache", "came from a cache"),
        ("dies", "the stream ended before the reply had finished"),
        ("refuses", "HTTP 500"),
        ("cannot-start", "ended with status 1 while starting: no such tensor"),
    ],
)
def test_a_faulty_server_gives_no_figure(run, fake, tmp_path, fault, reason):
    summary = run([fake("honest"), fake(fault)], [SINGLE])

    assert values(summary, fault) == {}
    assert set(values(summary, "honest")) == {FIRST_TOKEN, PREFILL, DECODE}
    [failure] = summary.failures
    assert failure.startswith(fault) and reason in failure
    assert {row[2] for row in report.comparison(summary).rows} == {"failed"}
    assert not report.ratios(summary).rows


def test_a_disturbed_launch_gives_no_figure(run, fake, monkeypatch):
    monkeypatch.setattr(load.Watch, "disturbance", lambda self: "make (process 7) was busy")
    summary = run([fake("honest")], [SINGLE])
    assert not summary.figures
    assert "make (process 7)" in summary.failures[0]


def test_a_rehearsal_sends_other_prompts_and_counts_for_nothing(run, fake, tmp_path):
    summary = run([fake("honest")], [Case("clients", 16, 4, clients=3, rehearsed=True)])
    _, _, requests = RunFolder(tmp_path / "run").read()
    timed = requests[4:]
    span = max(each.sent + each.events[-1].seconds for each in timed) - min(each.sent for each in timed)
    assert [request.role for request in requests] == ["warm-up"] * 4 + ["client"] * 3
    assert len({request.body for request in requests}) == 7
    assert values(summary, "honest")[AGGREGATE] == pytest.approx(3 * 4 / span)


def test_a_cache_on_disk_never_meets_a_prompt_twice(run, fake, tmp_path):
    for name in ("one", "two"):
        run([fake("honest", "--state", tmp_path)], [Case("single", 200, 4)], rounds=2, out=tmp_path / name)
    prompts = list(map(json.loads, (tmp_path / "history").read_text().splitlines()))
    long = [prompt for prompt in prompts if len(prompt) > 100]
    assert len(long) == 4
    assert all(shared_length(*pair) < 64 for pair in combinations(long, 2))


def test_the_folder_alone_gives_the_summary(run, fake, model, tmp_path, capsys):
    summary = run([fake("a"), fake("b")], [SINGLE], rounds=2)
    assert capsys.readouterr().out.splitlines()[0] == "a: 7 (fake); b: 7 (fake)"
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    record, launches, requests = RunFolder(moved).read()
    bodies = [request.body for request in requests if request.role == "single"]

    assert [launch.engine for launch in launches] == ["a", "b", "b", "a"]
    assert bodies[0] == bodies[1] != bodies[2] == bodies[3]
    assert {line["name"] for line in map(json.loads, (moved / "prompts.jsonl").read_text().splitlines())} >= set(bodies)
    assert record.engines[0].model.sha256 == {model.path.name: hashlib.sha256(model.path.read_bytes()).hexdigest()}
    assert launches[0].command[-2:] == ["--fault", "a"]
    assert all(launch.startup_seconds > 0 and launch.resident_bytes > 1e6 for launch in launches)
    assert all((each.in_order(True), each.in_order(False)) == tuple(each.by_round.values()) for each in summary.figures)

    first, second = values(summary, "a"), values(summary, "b")
    expected = [second[FIRST_TOKEN] / first[FIRST_TOKEN], *(first[rate] / second[rate] for rate in (PREFILL, DECODE))]
    assert [row[1] for row in report.ratios(summary).rows] == [f"{ratio:.2f}x" for ratio in expected]

    commands.summary(moved, as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert [each["median"] for each in printed["figures"]] == [each.median for each in summary.figures]
    assert printed == json.loads((moved / "summary.json").read_text())
    commands.markdown([moved, moved], plot=tmp_path / "rates.png")
    page = capsys.readouterr().out
    assert "| 200-token prompt: decode (tokens/s) |" in page and "(random weights)" in page
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in (moved / "figures.png", tmp_path / "rates.png"))

    lines = (moved / "launches.jsonl").read_text().splitlines()
    (moved / "launches.jsonl").write_text("\ufeff" + "\r\n".join(lines[:-1]), encoding="utf-8")
    with pytest.raises(BenchmarkError, match="a, 200-token prompt, round 2: the run was interrupted"):
        commands.summary(moved)
    (moved / "requests.jsonl").write_text("{")
    with pytest.raises(BenchmarkError, match=r"requests\.jsonl is damaged"):
        summarise(moved)


def test_conversations_show_what_was_recomputed(run, fake):
    histories = ("verbatim", "reformatted", "clock")
    summary = run([fake("honest")], [Case("voice", 100, 4, history=each) for each in histories], cold_turns=0)
    verbatim, reformatted, clock = (
        [turn.recomputed_tokens[0] for turn in summary.turns if turn.case.history == each][1:] for each in histories
    )
    questions = [len(f"<user>{question}<assistant>") for question in scenarios.SCRIPT["questions"][1:]]

    assert verbatim == questions
    assert reformatted == [length + len("**123**") for length in questions]
    assert clock == sorted(clock) and clock[-1] > sum(questions)


def test_replies_are_compared_with_a_cold_run(run, fake):
    summary = run([fake("honest"), fake("drifts")], [Case("agent", 150, 4, history="verbatim")], cold_turns=1)
    compared = {
        (turn.engine, turn.number): turn.matches_cold for turn in summary.turns if turn.matches_cold is not None
    }
    assert compared == {("honest", 6): True, ("drifts", 6): False}


def test_restart_keeps_the_state_folder_and_idle_is_measured(run, fake, tmp_path, monkeypatch):
    for module, name in ((scenarios, "SAVE_SECONDS"), (server, "SETTLE_SECONDS"), (server, "IDLE_SECONDS")):
        monkeypatch.setattr(module, name, 0.01)
    cases = [Case("restart", 150, 4), Case("idle", 64, 0), Case("tasks", 0, 24)]
    summary = run([fake("honest", "--state", "{state}")], cases)
    usage = {request.role: request.usage for request in RunFolder(tmp_path / "run").read()[2]}

    assert usage["before"].cached_tokens == 0
    assert usage["after"].cached_tokens == usage["after"].prompt_tokens
    assert [figure.metric.name for figure in summary.figures][2:] == [
        "CPU use",
        *(f"decode, {task}" for task in ("edit", "quote", "prose")),
    ]


def test_pillion_itself_passes_the_checks(run, model, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)  # after some prompts, a random model may write no text
    summary = run([engines.pillion(model).with_flags("--device cpu")], [Case("clients", 16, 24, clients=2)])
    assert not summary.failures and not summary.notes
    assert set(values(summary, "pillion")) == {AGGREGATE}
    assert summary.run.engines[0].version == importlib.metadata.version("pillion")


def test_options_shape_the_engines_commands(model, tiny_model, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(commands, "measure", lambda chosen, *rest, **options: asked.extend(chosen))
    monkeypatch.setattr(commands, "summary", lambda *arguments: None)
    monkeypatch.setattr(os, "environ", {"PILLION_ISA": "avx2", "PILLION_API_KEY": "secret", "HOME": "/home/a"})
    other = tiny_model("llama", "Q8_0")
    commands.serving(
        str(model.path),
        tmp_path,
        ik_server=tmp_path / "server",
        server=[r"""mine=C:\bin\serve --port {port} --json '{"a": 1}'"""],
        flags=["pillion=--device cpu"],
        variant=["pillion=--cache-type q8_0"],
        model_for=[f"mine={other}"],
        without=["pillion"],
    )
    shown = {engine.name: engine.shown({"port": 81}) for engine in asked}

    assert list(shown) == ["ik_llama.cpp", "ik_llama.cpp -rtr", "mine", "pillion --cache-type q8_0"]
    assert shown["ik_llama.cpp -rtr"] == [*shown["ik_llama.cpp"], "-rtr"]
    assert shown["pillion --cache-type q8_0"][:3] == ["PILLION_ISA=avx2", "pillion", "serve"]
    assert shown["pillion --cache-type q8_0"][-4:] == ["--device", "cpu", "--cache-type", "q8_0"]
    assert shown["mine"][-4:] == ["--port", "81", "--json", '{"a": 1}']
    assert (asked[2].program, asked[2].model.path) == ((r"C:\bin\serve",), other)


def test_different_files_show_their_weight_bytes(run, fake, tiny_model):
    smaller = replace(fake("smaller"), model=Model(str(tiny_model("llama", "Q8_0"))))
    label, *sizes = report.comparison(run([fake("honest"), smaller], [Case("clients", 16, 2)])).rows[-1]
    assert label == "weights read per token (MB)"
    assert float(sizes[1]) / float(sizes[0]) == pytest.approx(34 / 128, rel=0.02)


def test_a_run_refuses_a_used_folder(run, fake, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(BenchmarkError, match="not an empty folder"):
        run([fake("honest")], [SINGLE], out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenarios": "single,fast"}, "not 'fast'"),
        ({"clients": "500"}, "from 1 to 51"),
        ({"prompt_tokens": "2k"}, "not '2k'"),
        ({"without": ["pillion"]}, "at least one engine"),
        ({"server": ["mine=serve --port 80"]}, "where to listen"),
        ({"server": ["pillion=serve {port}"]}, "a name of its own"),
        ({"server": ["mine='serve {port}"]}, "No closing quotation"),
        ({"without": ["pillion"], "server": ["mine=no-such-program {port}"]}, "cannot run mine"),
        ({"flags": ["llama=-fa on"]}, "no engine is named 'llama'"),
        ({"request_fields": "[1]"}, "a JSON object"),
    ],
)
def test_mistakes_are_named(model, tmp_path, options, message):
    with pytest.raises(BenchmarkError, match=message):
        commands.serving(str(model.path), tmp_path / "run", **options)
