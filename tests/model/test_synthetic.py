import gguf
import numpy as np
import pytest

from perf.synthetic import MATRIX_TYPES
from pillion.engine.model import ModelFile
from pillion.quant.formats import FORMATS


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
