import pytest

from pillion.quant.simd.isa import supported


@pytest.fixture(params=list(supported()))
def isa(request, monkeypatch):
    """Runs the test on each instruction set that this processor has."""
    monkeypatch.setenv("PILLION_ISA", request.param)
    return request.param
