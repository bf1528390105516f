import sys
from pathlib import Path

import pytest

from perf import load, machine
from perf.model import Model
from perf.serving.engines import EngineSpec

MACHINE = machine.Machine("Test CPU", 2, 1 << 30, "Test", None, None, 1, machine.Ceilings("test", 1e10, 1e11, 5e10))


@pytest.fixture
def quiet_machine(monkeypatch):
    """Tests run beside other work, and need no real ceilings."""
    monkeypatch.setattr(load, "require_quiet_machine", lambda programs=(): None)
    monkeypatch.setattr(load.Watch, "disturbance", lambda self: None)
    monkeypatch.setattr(machine, "measure_machine", lambda threads: MACHINE)


@pytest.fixture(scope="session")
def model(tiny_model):
    return Model(str(tiny_model()))


@pytest.fixture(scope="session")
def fake(model):
    def engine(name, *flags):
        program = (sys.executable, str(Path(__file__).with_name("fake_server.py")))
        return EngineSpec(name, program, ("--port", "{port}", "--fault", name, *map(str, flags)), model)

    return engine
