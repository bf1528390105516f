import gguf
import numpy as np
import pytest

from perf.synthetic import MATRIX_TYPES
from perf.synthetic.families import FAMILIES
from pillion.engine.model import ModelFile
from pillion.engine.recipes import build_graph
from pillion.engine.state_layout import StateLayout
from pillion.quant.formats import FORMATS
from tests.support.reference_backend import ReferenceBackend
from tests.support.sequences import all_logits, capacity_for


def test_every_runnable_type_can_be_generated():
    assert sorted(MATRIX_TYPES) == sorted(FORMATS)


@pytest.mark.parametrize("matrix_type", MATRIX_TYPES)
def test_matrices_have_the_type_and_keep_their_inputs_size(tiny_model, matrix_type):
    tensors = ModelFile(tiny_model("llama", matrix_type, layers=1)).tensors
    assert {tensor.format for tensor in tensors.values() if tensor.rows > 1} == {matrix_type}
    down = tensors["blk.0.ffn_down.weight"]
    weights = gguf.dequantize(down.data, gguf.GGMLQuantizationType[matrix_type]) * np.sqrt(down.columns)
    assert abs(weights.mean()) < 0.05
    assert weights.std() == pytest.approx(1, abs=0.1)


def test_the_seed_alone_decides_the_file(tiny_model):
    first, again, other = tiny_model("gemma4"), tiny_model("gemma4", seed=0), tiny_model("gemma4", seed=1)
    assert first != again
    assert first.read_bytes() == again.read_bytes() != other.read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_models_logits_depend_on_distant_tokens(tiny_model, family):
    """Otherwise the tests of caches and snapshots would pass with the wrong state."""
    graph = build_graph(ModelFile(tiny_model(family)))
    layout = StateLayout(graph, "f16")
    tokens = np.random.default_rng(0).integers(0, 256, 64).tolist()
    logits, other_start = (
        all_logits(ReferenceBackend(graph, layout, capacity_for(layout, 64)), layout, each)[-24:]
        for each in (tokens, [*range(16), *tokens[16:]])
    )
    assert 1 < logits.std() < 3
    assert np.abs(logits - other_start).mean() > 0.1
    assert len(set(logits.argmax(1))) > 8
