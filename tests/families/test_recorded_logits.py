"""Every family's logits against those recorded from transformers and from llama.cpp."""

from contextlib import closing

import numpy as np
import pytest

from pillion.engine.cpu import open_cpu
from pillion.engine.model import ModelFile
from pillion.engine.recipes import RECIPES
from pillion.engine.state_layout import StateLayout
from tests.families.cases import CASES, EXACT, RECORDINGS
from tests.support.reference_backend import ReferenceBackend
from tests.support.sequences import all_logits, capacity_for


def assert_matches_both(logits, recording, case):
    assert np.abs(logits - recording.transformers).max() < case.rounding
    assert (np.abs(logits - recording.llama_cpp).max() < case.rounding) == case.llama_cpp_agrees


def test_every_architecture_and_every_recording_has_a_case(recorded):
    assert {ModelFile(recorded(name).path).architecture for name in CASES} == set(RECIPES)
    assert {path.stem for path in RECORDINGS.iterdir()} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_without_rounding_the_graph_is_transformers_model(recorded, name):
    assert recorded(name).error() < EXACT


@pytest.mark.parametrize("name", CASES)
def test_the_reference_backend_in_prefill_and_then_step_by_step(recorded, name):
    recording = recorded(name)
    graph = recording.graph()
    layout = StateLayout(graph)
    backend = ReferenceBackend(graph, layout, capacity_for(layout, len(recording.tokens)))
    chunks = [61, *[1] * 5, 60, *[1] * 4, 10]  # single steps across both page boundaries
    assert_matches_both(all_logits(backend, layout, recording.tokens, chunks), recording, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_in_prefill_and_step_by_step(recorded, name):
    recording = recorded(name)
    graph = recording.graph()
    layout = StateLayout(graph)
    with closing(open_cpu(graph, layout, capacity_for(layout, len(recording.tokens)), threads=1)) as backend:
        at_once = all_logits(backend, layout, recording.tokens)
        step_by_step = all_logits(backend, layout, recording.tokens, chunks=1)
    assert_matches_both(at_once, recording, CASES[name])
    assert np.array_equal(step_by_step, at_once)
