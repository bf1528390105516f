"""The vector mathematics against float64."""

from contextlib import closing

import numpy as np
import pytest

from pillion.engine import graph as g
from pillion.engine.backend import Capacity, Span
from pillion.engine.cpu import open_cpu
from pillion.engine.state_layout import StateLayout
from tests.support.cpu import run
from tests.support.reference_backend import ACTIVATIONS, rotate
from tests.support.tensors import floats

SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 2048), np.linspace(0, 20, 8192)]).astype(np.float32)


def apply(function, x):
    return run(g.Activation(g.Embedding(floats(x[None])), function), [0])[0][0]


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations_are_right_to_a_few_last_places(function, isa):
    x = np.concatenate([SIZES, -SIZES]).clip(max=88 if function == "exp" else None)
    want = ACTIVATIONS[function](x.astype(np.float64))
    # Rounding an exponent of size |x| to float32 moves its power by |x| last places.
    relative = 1e-6 + 1e-7 * np.abs(x).clip(max=100)
    assert (np.abs(apply(function, x) - want) <= relative * np.abs(want) + 1e-7 * (x < -1)).all()


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_what_is_not_a_number_stays_so(function, isa):
    assert np.isnan(apply(function, np.full(32, np.nan))).all()


def test_angles_lose_nothing_at_the_end_of_the_longest_context():
    context, rotation = 2**24, g.Rotation(tuple(1e4 ** -(np.arange(24) / 24)), adjacent=True)
    graph = g.Graph(g.Rotary(g.Embedding(floats(np.ones((1, 96)))), 48, rotation), context)
    with closing(open_cpu(graph, StateLayout(graph), Capacity(8, 8, context, (), 0), 1)) as backend:
        got = backend.forward([Span([0] * 8, context - 8, (), outputs=8)])
        np.testing.assert_allclose(got, rotate(np.ones((8, 2, 48)), context - 8, rotation).reshape(8, -1), atol=2e-6)
