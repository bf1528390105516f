"""The planner with a Vulkan device, as users meet it."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from perf import load, placements
from pillion.api.cli.commands import pillion
from pillion.engine import Engine, SettingError, Settings, gpu, parse_size, plan_model, portable, storage
from pillion.engine.backend import Capacity
from pillion.engine.gpu import find_real_gpu
from pillion.engine.gpu.device import GpuDevice
from pillion.engine.gpu.self_check import agrees
from pillion.engine.gpu.weights import Weights
from pillion.engine.model import ModelFile
from pillion.engine.plan import Placement, Plan
from pillion.engine.planner import bench, decision, gpu_bench, probes, search
from pillion.engine.planner.candidates import by_role
from pillion.engine.planner.decision import Planner
from pillion.engine.recipes import build_graph
from pillion.engine.state_layout import StateLayout
from pillion.vk import gpu as vulkan
from pillion.vk.compiler import compile_shader
from pillion.vk.errors import OutOfMemoryError, VulkanError
from tests.support.engines import token_ids
from tests.support.planning import Roofline, rates_of
from tests.support.sequences import capacity_for

SMALL = {"threads": 1, "context": 256, "parallel": 2}
WEAK_GPU = Roofline(50e9, 1e11), Roofline(10e9, 1e12)
STRONG_GPU = Roofline(1e9, 1e10), Roofline(1e12, 1e13)


@pytest.fixture(autouse=True)
def plain_tier(monkeypatch):
    monkeypatch.setenv("PILLION_GPU_TIER", "plain")


@pytest.fixture
def model(tiny_model):
    return tiny_model("granitemoe", "F16")


@pytest.fixture
def pretend(adapter, monkeypatch):
    """Makes this device a real GPU of some kind, with made-up rates."""

    def pretend(machine, kind="integrated"):
        monkeypatch.setattr(gpu, "find_real_gpu", lambda: replace(adapter, kind=kind))
        monkeypatch.setattr(Planner, "rates", lambda self, *_: rates_of(self.subject, *machine, submit=1e-6))

    return pretend


def tokens_of(engine):
    reply = engine.complete(token_ids(0, 100), temperature=0, max_tokens=8, ignore_eos=True)
    reply.text()
    return reply.tokens


@pytest.fixture
def expected(model):
    with Engine(model, device="cpu", **SMALL) as engine:
        return tokens_of(engine)


def test_a_software_device_is_not_mistaken_for_a_gpu(adapter, monkeypatch):
    software, real = replace(adapter, kind="software"), replace(adapter, kind="integrated")
    for adapters, found in (([software], None), ([software, real], real)):
        monkeypatch.setattr(gpu, "find_adapters", adapters.copy)
        assert find_real_gpu() == found


def test_auto_follows_the_rates_and_its_saved_plan_does_the_same(model, pretend, expected, tmp_path):
    pretend(WEAK_GPU)
    planned = plan_model(model, save=tmp_path / "plan.json", **SMALL)
    assert set(planned.prefill.attention) == {"gpu"} and planned.decode.description == "CPU"
    assert planned.runner_up.description != planned.description
    for settings in ({}, {"plan": tmp_path / "plan.json"}):
        with Engine(model, **SMALL, **settings) as engine:
            assert (engine.placement.description, engine.placement.switch) == (planned.description, planned.switch)
            assert tokens_of(engine) == expected


def test_a_driver_that_fails_while_it_is_measured_leaves_the_cpu(model, pretend, expected, monkeypatch):
    pretend(WEAK_GPU)
    monkeypatch.setattr(Planner, "rates", Mock(side_effect=VulkanError("the device was lost")))
    with Engine(model, **SMALL) as engine:
        assert "the device was lost" in engine.placement.reason and tokens_of(engine) == expected


def test_a_shader_that_does_not_compile_for_the_device_leaves_the_cpu(model, pretend, expected, monkeypatch):
    pretend(STRONG_GPU)
    monkeypatch.setattr(GpuDevice, "compile_all", lambda _: compile_shader("broken", "nonsense"))
    with Engine(model, **SMALL) as engine:
        assert "does not compile" in engine.placement.reason and tokens_of(engine) == expected


def test_a_gpu_that_was_asked_for_and_cannot_be_measured_is_a_clear_error(model, pretend, monkeypatch):
    pretend(WEAK_GPU)
    monkeypatch.setattr(Planner, "rates", Mock(side_effect=VulkanError("the device was lost")))
    with pytest.raises(SettingError, match="cannot measure the GPU: the device was lost"):
        plan_model(model, gpu_layers=1, **SMALL)


def test_a_gpu_that_can_hold_nothing_is_not_measured(model, pretend, monkeypatch):
    pretend(STRONG_GPU)
    monkeypatch.setattr(Planner, "rates", Mock(side_effect=AssertionError))
    with Engine(model, gpu_memory="1m", **SMALL) as engine:
        assert engine.placement.reason == "no part of the model fits the GPU's budget of 1.0 MiB"


def test_unified_memory_that_other_programs_use_is_not_in_the_budget(adapter, monkeypatch):
    monkeypatch.setattr(portable, "available_memory", lambda: 1000)
    integrated, discrete = (replace(adapter, kind=kind, free_bytes=10_000) for kind in ("integrated", "discrete"))
    assert [decision.gpu_facts(each, Settings()).budget for each in (integrated, discrete)] == [900, 9000]


def test_running_out_of_memory_in_the_self_check_is_no_wrong_result():
    runner = Mock(forward=Mock(side_effect=OutOfMemoryError), batch=Mock(capacity=Capacity(256, 32, 256, (4,), 1)))
    with pytest.raises(OutOfMemoryError):
        agrees(runner, Mock(), 100)


def test_a_gpu_with_less_memory_than_it_promised_gets_a_smaller_plan(model, pretend, expected, monkeypatch):
    allocate = Weights._allocate

    def no_room_for_experts(weights, pieces, use):
        if any(piece.stack[0].experts > 1 for piece in pieces):
            raise OutOfMemoryError("the device is out of memory")
        return allocate(weights, pieces, use)

    pretend(STRONG_GPU)
    monkeypatch.setattr(Weights, "_allocate", no_room_for_experts)
    monkeypatch.setattr(gpu, "workspace_bytes", lambda *_: 0)  # which would dwarf this model's weights
    with Engine(model, **SMALL) as engine:
        assert engine.placement.gpu and "gpu" not in engine.placement.decode.feed_forward
        assert tokens_of(engine) == expected


def test_a_driver_that_cannot_pin_leaves_the_weights_in_the_file(model, pretend, expected, monkeypatch, tmp_path):
    def streaming_only(subject):
        prefill = Placement.of("cpu", ["gpu"] * 2, ["streamed"] * 2, "gpu")
        return [Plan(prefill, by_role(2, 2), 1, pinned=subject.gpu.pinnable > 0)]

    pretend(STRONG_GPU, "discrete")
    monkeypatch.setattr(decision, "candidates", streaming_only)
    monkeypatch.setattr(search, "_gains_by_phases", lambda *_: True)
    assert "pinned" in plan_model(model, save=tmp_path / "plan.json", **SMALL).description
    monkeypatch.setattr(Weights, "region", Mock(side_effect=OutOfMemoryError("the host is out of memory")))
    with Engine(model, **SMALL) as engine:
        assert "streamed, in steps" in engine.placement.description and tokens_of(engine) == expected
    monkeypatch.setattr(gpu, "choose_adapter", lambda _: replace(gpu.find_real_gpu(), kind="integrated"))
    with pytest.raises(SettingError, match="unified memory pins none; set pinned to false"):
        Engine(model, plan=tmp_path / "plan.json", **SMALL)


def test_what_cannot_fit_names_the_shortfall_and_settings_that_do(model, pretend):
    pretend(STRONG_GPU)
    whole = plan_model(model, gpu_layers=99, **SMALL).gpu_bytes
    budget = whole.workspace + whole.weights
    with pytest.raises(SettingError, match="more than the budget") as refusal:
        Engine(model, gpu_layers=99, gpu_memory=budget, **SMALL)
    memory, layers = re.search(r"gpu_memory to (\w+) or gpu_layers to (\d+)", str(refusal.value)).groups()
    assert plan_model(model, gpu_layers=99, gpu_memory=memory, **SMALL).description == "GPU"
    assert plan_model(model, gpu_layers=int(layers), gpu_memory=budget, **SMALL).gpu_bytes.weights < whole.weights


def test_no_setting_is_offered_that_would_be_refused(model, adapter, pretend, monkeypatch, tmp_path):
    pretend(STRONG_GPU)
    plan_model(model, save=tmp_path / "plan.json", **SMALL)
    monkeypatch.setattr(gpu, "choose_adapter", lambda _: replace(adapter, memory_bytes=1 << 20, free_bytes=1 << 20))
    with pytest.raises(SettingError, match=r"; set gpu_layers to 0 in place of the plan$"):
        Engine(model, plan=tmp_path / "plan.json", **SMALL)


@pytest.fixture
def allocated(monkeypatch):
    """The size of each allocation that counts against the GPU's budget."""
    sizes, allocate = [], vulkan._allocate

    def counting(device, needs, use):
        sizes.append(needs.size * (device.adapter.unified_memory or use.name == "DEVICE"))
        return allocate(device, needs, use)

    monkeypatch.setattr(vulkan, "_allocate", counting)
    return sizes


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen35moe", "gemma4"])
def test_the_largest_step_fits_the_estimated_workspace(tiny_model, open_backend, adapter, allocated, tier, family):
    graph = build_graph(ModelFile(tiny_model(family, "Q8_0")))
    tokens = gpu.batch_tokens(replace(adapter, kind="discrete"))
    capacity = replace(capacity_for(StateLayout(graph), tokens), batch_tokens=tokens, batch_outputs=32)
    open_backend(graph, capacity, tier)
    assert 0 < sum(allocated) <= gpu.workspace_bytes(graph, capacity)


@pytest.mark.parametrize(("machine", "kind"), [(WEAK_GPU, "integrated"), (STRONG_GPU, "discrete")])
def test_a_full_cache_stays_within_the_gpus_budget(model, pretend, allocated, machine, kind):
    pretend(machine, kind)
    with Engine(model, gpu_memory="48m", **SMALL | {"parallel": 64}) as engine:
        assert engine.placement.gpu
        backend, capacity = engine._worker.backend, engine._memory.capacity
        for page in range(capacity.pages[0]):
            backend.copy_page(0, 0, page)
        assert parse_size("12m") < sum(allocated) <= parse_size("48m")


def test_a_sweep_times_the_choice_beside_the_plans_asked_for(model, pretend, monkeypatch, tmp_path):
    pretend(STRONG_GPU)
    monkeypatch.setattr(load, "require_quiet_machine", lambda: None)
    monkeypatch.setattr(placements, "_ROUNDS", 1)
    out, plot = tmp_path / "sweep.json", tmp_path / "sweep.png"
    placements.placements(str(model), prompt_tokens=64, kinds="cpu", threads=1, out=out, plot=plot)

    [sweep] = json.loads(out.read_text())["sweeps"]
    cpu, chosen = sweep["rows"]
    assert (cpu["chosen"], chosen["chosen"]) == (False, True)
    assert "GPU" not in cpu["plan"] and "GPU" in chosen["plan"]
    for phase in ("prefill", "decode"):
        assert chosen["predicted"][phase] > cpu["predicted"][phase]
        assert 0 < cpu["measured"][phase] != chosen["measured"][phase] > 0
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_commands_measure_once_and_show_a_plan(model, adapter, tmp_path, monkeypatch):
    """The probes are real, but small."""
    shaders = storage.cache_path
    monkeypatch.setattr(storage, "cache_path", lambda name: tmp_path if name == "rates" else shaders(name))
    monkeypatch.setattr(bench, "_STEP_SIZES", (1, 64))
    for name, value in (("_MOST_CPU_SETS", 2), ("_MOST_BLOCKS", 2), ("_LEAST_BLOCKS", 2), ("COLD_BYTES", 1 << 20)):
        monkeypatch.setattr(probes, name, value)
    monkeypatch.setattr(decision.gpu, "batch_tokens", lambda _: 512)

    def run(*arguments):
        result = CliRunner().invoke(pillion, list(map(str, arguments)), catch_exceptions=False)
        return result.stdout, result.stderr

    split = "plan", model, "--device", "vulkan", "-ngl", 1, "-t", 1
    text, progress = run(*split)
    assert "Measuring" in progress
    assert all(each in text for each in ("1 of 2 layers on the GPU", "CG", "ffn_up_exps", "only CPU-only"))
    text, progress = run(*split, "--json")
    assert not progress and json.loads(text)["decode"]["tokens_per_second"] > 0
    cpu, *others = json.loads(run("devices", "--json")[0])
    [listed] = (each for each in others if each["name"] == adapter.name)
    assert cpu["rates"]["Q4_K"]["bytes_per_second"] > 0 and listed["memory_types"] and listed["read_back"]
    assert adapter.name[:8] in run("devices")[0]


def test_probes_wait_for_a_gpus_clocks_to_rise_and_no_longer(adapter, monkeypatch):
    """A simulated GPU, which is five times as slow until it has worked for a second."""
    now = worked = 0.0

    def run(*_):
        nonlocal now, worked
        seconds = 0.005 if worked > 1 else 0.025
        now, worked = now + seconds, worked + seconds
        return seconds

    monkeypatch.setattr(gpu_bench, "Gpu", lambda adapter: Mock(adapter=adapter))
    monkeypatch.setattr(gpu_bench, "Bench", lambda *_: Mock(run=run))
    monkeypatch.setattr(gpu_bench, "perf_counter", lambda: now)
    raise_clocks = gpu_bench.GpuBench(replace(adapter, kind="discrete"), 1, Mock(), Mock())._raise_clocks
    raise_clocks()
    for worked, most_seconds in ((0, 1.1), (2, 0.01)):  # noqa: B007 - `run` reads it
        started = now
        raise_clocks()
        assert now - started < most_seconds and run() == 0.005
