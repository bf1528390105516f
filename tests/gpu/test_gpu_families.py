"""Whole models on the GPU against the NumPy reference."""

import numpy as np
import pytest

from pillion.engine.gpu.tiers import Tier
from pillion.engine.model import ModelFile
from pillion.engine.recipes import build_graph
from pillion.engine.state_layout import StateLayout
from tests.support.reference_backend import ReferenceBackend
from tests.support.sequences import all_logits, capacity_for

FAMILIES = ["llama", "granitemoe", "qwen35moe", "gemma3", "gemma4"]
CHUNKS = [70, 1, 3, 9, 1, 50, 1, 2]  # every size class, on both sides of a page's end and of a split


def load(path, cache_type="f16"):
    graph = build_graph(ModelFile(path))
    return graph, StateLayout(graph, cache_type), np.random.default_rng(0).integers(0, 256, sum(CHUNKS)).tolist()


def assert_close(got, want, tolerance):
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    # Rounding can tip a near tie between two experts, which moves that one token further.
    assert np.quantile(errors, 0.9) < tolerance and errors.max() < 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_the_reference(open_backend, tiny_model, family, tier):
    graph, layout, tokens = load(tiny_model(family, "Q8_0"))
    capacity = capacity_for(layout, len(tokens))
    want = all_logits(ReferenceBackend(graph, layout, capacity), layout, tokens)
    got = all_logits(open_backend(graph, capacity, tier), layout, tokens, CHUNKS)
    assert_close(got, want, 2e-3 if tier is Tier.PLAIN else 6e-2)
