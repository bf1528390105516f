"""The thread team, with more threads than cores, so that they are interrupted anywhere."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest

from pillion.engine import graph as g
from tests.support.cpu import run
from tests.support.tensors import floats

DEADLOCK_SECONDS = 300


def without_deadlock(function):
    """Native code cannot be interrupted, so a stuck thread is left behind."""
    outcome = Future()
    threading.Thread(target=lambda: outcome.set_result(function()), daemon=True).start()
    return outcome.result(DEADLOCK_SECONDS)


@pytest.mark.parametrize("threads", [4, 8])
def test_no_unit_is_lost_when_waves_have_fewer_units_than_threads(threads):
    rows, shift = np.arange(64).reshape(2, 32), floats(np.roll(np.eye(256, 32), 1, axis=1))
    x = g.Embedding(floats(rows))
    for _ in range(1025):
        x = g.Columns(g.Linear(x, shift), 0, 32)
    results = without_deadlock(lambda: run(x, *[[0, 1], [1, 0]] * 400, threads=threads))
    want = np.roll(rows, -1, axis=1)
    np.testing.assert_array_equal(results, [want, want[::-1]] * 400)


def test_closing_ends_the_helpers():
    before = set(threading.enumerate())
    run(g.Embedding(floats(np.ones((2, 32)))), [0, 1], threads=5)
    assert set(threading.enumerate()) <= before
