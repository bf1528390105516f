import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from perf import load
from perf.errors import BenchmarkError
from perf.load import Process

SHELL = Process(10, 1, "bash", False, 1.0)
MAKE = Process(11, 10, "make", False, 0.0)
COMPILER = Process(12, 11, "cc1plus", False, 500.0)


@pytest.fixture
def machine(monkeypatch):
    """Shows the check a table of processes, as a function of how often it has looked."""

    def show(table):
        looks = iter(range(1000))
        monkeypatch.setattr(load, "other_processes", lambda: {each.pid: each for each in table(next(looks))})

    monkeypatch.setattr(load.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(load, "_nvidia_processes", set)
    return show


@pytest.mark.parametrize("program", ["llama-server", "ollama", "pillion", "my-engine"])
def test_an_idle_engine_is_refused_unless_it_is_stopped(machine, program):
    engine = Process(20, 10, program, False, 3.0)
    machine(lambda look: [SHELL, engine])
    with pytest.raises(BenchmarkError, match=rf"another engine is alive, {program} \(process 20\)"):
        load.require_quiet_machine({"my-engine"})
    machine(lambda look: [SHELL, replace(engine, halted=True)])
    load.require_quiet_machine({"my-engine"})


def test_a_busy_process_is_named(machine):
    machine(lambda look: [SHELL, MAKE, replace(COMPILER, cpu_seconds=100.0 * look)])
    with pytest.raises(BenchmarkError, match=r"cc1plus \(process 12\)"):
        load.require_quiet_machine()


def test_a_build_of_short_lived_compilers_is_named(machine):
    machine(lambda look: [SHELL, replace(MAKE, cpu_seconds=100.0 * look)])
    with pytest.raises(BenchmarkError, match=r"make \(process 11\)"):
        load.require_quiet_machine()


def test_time_spent_before_the_watch_is_no_load(machine):
    machine(lambda look: [replace(SHELL, cpu_seconds=501.0)] if look else [SHELL, MAKE, COMPILER])
    assert load.Watch().disturbance() is None


def test_a_process_on_an_nvidia_gpu_is_named(machine, monkeypatch):
    monkeypatch.setattr(load, "_nvidia_processes", lambda: {99})
    machine(lambda look: [SHELL])
    with pytest.raises(BenchmarkError, match="process 99 is computing on the GPU"):
        load.require_quiet_machine()
    machine(lambda look: [Process(99, 1, "blender", False, 0.0)])
    with pytest.raises(BenchmarkError, match=r"blender \(process 99\) is computing on the GPU"):
        load.require_quiet_machine()


@pytest.mark.parametrize(
    "fdinfo",
    [
        "drm-client-id:\t4\ndrm-engine-compute:\t{busy} ns\ndrm-engine-capacity-video:\t2\n",
        "drm-client-id:\t4\ndrm-cycles-ccs:\t{busy}\ndrm-total-cycles-ccs:\t{clock}\n",
    ],
    ids=["amdgpu", "xe"],
)
@pytest.mark.parametrize(("busy", "verdict"), [(500, "bash (process 10) is computing on the GPU"), (20, None)])
def test_a_process_on_an_integrated_gpu_is_named(machine, monkeypatch, fdinfo, busy, verdict):
    readings = iter(load.drm_usage(fdinfo.format(busy=busy * n, clock=1000 * n), 1000 * n) for n in (1, 2))
    machine(lambda look: [SHELL])
    monkeypatch.setattr(load, "_gpu_counters", lambda _: {(10, name): each for name, each in next(readings).items()})
    assert load.Watch().disturbance() == verdict


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("/opt/bin/llama-server -m x.gguf", "llama-server"),
        ("python3.11 /venv/bin/pillion serve x.gguf", "pillion"),
        ("python -m pillion.api serve x.gguf", "pillion"),
        ("timeout 60 python -m perf serving --llama-server llama-server", "timeout"),
        ("vim pillion", "vim"),
    ],
)
def test_a_command_line_is_named_by_what_it_runs(command, program):
    assert load.program_name(command.split()) == program


def test_real_processes_are_seen_but_not_our_own():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        seen = load.other_processes()
        child.communicate(b"\n")
    assert psutil.Process().ppid() in seen
    assert not {child.pid, psutil.Process().pid} & set(seen)
