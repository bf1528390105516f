"""The tuning commands run the real backend on small shapes. The tests check what is counted, never how fast."""

import json
import subprocess
import sys

import numpy as np
import pytest

from perf import ceilings, load, startup
from perf.errors import BenchmarkError
from perf.tuning import commands
from perf.tuning.step import Step, StepShape
from pillion.engine import portable
from pillion.engine.cpu.kernel_cache import chosen_isa, load_kernels
from pillion.engine.state_layout import StateLayout
from tests.perf.conftest import MACHINE


@pytest.fixture
def run(quiet_machine, capsys, tmp_path):
    def results(command, *arguments, **options):
        command(*arguments, seconds=0, as_json=True, plot=tmp_path / "plot.png", **options)
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return json.loads(capsys.readouterr().out)["results"]

    return results


def work(row):
    return row["bytes_per_second"] * row["operator_seconds"], row["products_per_second"] * row["operator_seconds"]


def test_kernels_are_held_against_the_ceiling_that_binds(run):
    one, many, _, floats = run(commands.kernels, "q8_0,F32", "1,64", rows=64, columns=256)
    assert work(one) == pytest.approx((64 * 256 // 32 * 34, 64 * 256))
    assert work(floats) == pytest.approx((64 * 256 * 4, 64 * 256 * 64))
    assert [row["limit"] for row in (one, many, floats)] == ["bandwidth", "arithmetic", "arithmetic"]
    assert one["share"] == pytest.approx(one["bytes_per_second"] / MACHINE.ceilings.read_bytes)
    assert many["share"] == pytest.approx(many["products_per_second"] / MACHINE.ceilings.integer_products)
    assert floats["share"] == pytest.approx(floats["products_per_second"] / MACHINE.ceilings.float_products)


def test_attention_counts_the_cache_and_the_causal_half(run):
    one, three = run(commands.attention, "4/2/64", "100", "1,3")
    assert work(one) == pytest.approx((101 * 2 * 2 * 64 * 2, 101 * 2 * 4 * 64))
    assert work(three)[1] == pytest.approx((101 + 102 + 103) * 2 * 4 * 64)


@pytest.fixture
def small_ceiling(monkeypatch):
    monkeypatch.setattr(ceilings, "BEYOND_CACHE_BYTES", 1 << 20)


def test_depth_counts_weights_and_cache(run, model, small_ceiling):
    shallow, deep = run(commands.depth, str(model.path), "0,640", tokens=4)
    read = [row["decode_bytes_per_second"] / row["decode_tokens_per_second"] for row in (shallow, deep)]
    assert read[0] > model.graph.weight_bytes_per_token
    assert read[1] - read[0] == pytest.approx(10 * StateLayout(model.graph).pools[0].page_bytes)


def test_each_decode_reading_is_held_against_the_ceiling_beside_it(run, model, small_ceiling, monkeypatch):
    step_seconds, most = iter([1, 1 / 40, 1 / 20, 1 / 10]), iter([8e9, 2e9, 4e9])
    monkeypatch.setattr(Step, "seconds", lambda *_: next(step_seconds))
    monkeypatch.setattr(ceilings.ReadCeiling, "bytes_per_second", lambda _: next(most))
    [row] = run(commands.depth, str(model.path), "0", tokens=4)
    assert row["decode_tokens_per_second"] == pytest.approx(20)
    assert row["share_of_ceiling"] == pytest.approx(40 * row["decode_bytes_per_second"] / 20 / 8e9)


@pytest.mark.parametrize(("family", "operator"), [("qwen35moe", "delta_net"), ("gemma3", "attention")])
def test_a_profile_names_a_real_steps_operators(run, tiny_model, family, operator):
    parts = run(commands.profile, str(tiny_model(family)), tokens=2, depth=200, sequences=3)["operator_seconds"]
    assert any(operator in label for label in parts) and any("ffn_down" in label for label in parts)
    assert list(parts.values()) == sorted(parts.values(), reverse=True)


@pytest.mark.parametrize(("draft", "outputs"), [(False, 1), (True, 4)])
def test_a_draft_is_profiled_with_logits_for_every_token(run, model, monkeypatch, draft, outputs):
    seen, spans = set(), Step._spans
    monkeypatch.setattr(Step, "_spans", lambda step: seen.add(spans(step)[0].outputs) or spans(step))
    run(commands.profile, str(model.path), tokens=4, depth=0, draft=draft)
    assert seen == {outputs}


def test_a_disturbed_measurement_prints_nothing(run, monkeypatch, capsys):
    monkeypatch.setattr(load.Watch, "disturbance", lambda self: "make (process 7) was busy")
    with pytest.raises(BenchmarkError, match="discarded: make"):
        run(commands.kernels, "F32", "1", rows=32, columns=32)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (commands.kernels, {"formats": "Q9_K"}, "not 'q9_k'"),
        (commands.kernels, {"formats": "Q4_K", "rows": 96}, "multiples of 256"),
        (commands.attention, {"heads": "7/2/64"}, "whole groups"),
    ],
)
def test_mistakes_are_named(run, command, options, message):
    with pytest.raises(BenchmarkError, match=message):
        run(command, **options)


def test_a_step_beyond_the_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr(portable, "available_memory", lambda: 1 << 20)
    with pytest.raises(BenchmarkError, match="GiB are free"):
        Step(model.graph, StateLayout(model.graph), StepShape(1, 10_000), 1, [1])


@pytest.mark.parametrize("streams", ceilings.STREAMS)
def test_the_read_kernel_reads_every_line_of_its_share(streams):
    data, sink = np.random.default_rng(0).integers(0, 1 << 31, (1024, 16), np.int32), np.zeros(16, np.int32)
    call(ceilings.read_lines(streams), data, sink, 256 * 64, 768 * 64)
    assert (sink == np.bitwise_xor.reduce(data[256:768])).all()


@pytest.mark.parametrize("integers", [True, False])
def test_the_multiply_kernels_do_the_products_that_they_are_credited_with(integers):
    ones = np.ones(ceilings.OPERAND_BYTES, np.int8 if integers else np.float32)
    sums = np.zeros(ceilings.OPERAND_BYTES, np.int32 if integers else np.float32)
    call(ceilings.multiply_tiles(integers), ones, sums, 0, 100)
    assert sums.sum() == 100 * ceilings.products_per_unit(chosen_isa(), integers)


def call(kernel, source, sink, start, stop):
    entry = ceilings.ENTRY(load_kernels([kernel], chosen_isa())[kernel])
    entry(ceilings.pack(ceilings.Memory(source.ctypes.data, sink.ctypes.data)), start, stop, 0)


def test_startup_times_an_empty_cache_and_then_a_warm_one(quiet_machine, model, monkeypatch, capsys, tmp_path):
    log = tmp_path / "log"
    script = (
        "import os, pathlib; cache = pathlib.Path(os.environ['PILLION_CACHE_DIR'], 'kernel');"
        f"print(cache.exists(), file=open({str(log)!r}, 'a')); cache.touch(); print('Paris')"
    )
    monkeypatch.setattr(startup, "PILLION", (sys.executable, "-c", script))
    startup.startup(str(model.path), rounds=2, as_json=True)
    assert len(json.loads(capsys.readouterr().out)["results"]["warm_seconds"]) == 2
    assert log.read_text().split() == ["False", "True", "True"]

    monkeypatch.setattr(startup, "PILLION", (sys.executable, "-c", "raise SystemExit('no such tensor')"))
    with pytest.raises(BenchmarkError, match="no answer: no such tensor"):
        startup.startup(str(model.path))


def test_a_mistake_on_the_command_line_is_one_line(tmp_path):
    result = subprocess.run([sys.executable, "-m", "perf", "summary", tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"perf: {tmp_path} is not a run folder: it has no run.json\n")
