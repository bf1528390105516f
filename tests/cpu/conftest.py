import pytest

from pillion.engine import portable
from pillion.engine.cpu.program import Program, padded
from pillion.quant.rows import Rows
from pillion.quant.simd.isa import supported
from tests.support.cpu import fenced_bytes


@pytest.fixture(params=list(supported()))
def isa(request, monkeypatch):
    """Runs the test on each instruction set that this processor has."""
    monkeypatch.setenv("PILLION_ISA", request.param)
    return request.param


@pytest.fixture
def fences(monkeypatch):
    """Takes each buffer out of the workspace, fills it with NaN and ends it at a fence, as it does pools and slots."""
    memory, locate = {}, Program.locate

    def locate_apart(program, buffer, workspace):
        if buffer.array is not None:
            return locate(program, buffer, workspace)
        if buffer not in memory:
            rows = program.threads if buffer.per_thread else buffer.rows
            memory[buffer] = fenced_bytes((rows - 1) * buffer.stride + padded(buffer.row_bytes))
            memory[buffer][:] = 0xFF
        strides = (0, buffer.stride) if buffer.per_thread else (buffer.stride, 0)
        return Rows(memory[buffer].ctypes.data, *strides)

    monkeypatch.setattr(Program, "locate", locate_apart)
    monkeypatch.setattr(portable, "allocate", fenced_bytes)
