from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from pillion.engine.model import Metadata, ModelFile
from pillion.engine.recipes import build_graph
from pillion.engine.state_layout import StateLayout
from pillion.engine.tensor import Tensor
from tests.families.cases import RECORDINGS
from tests.support.reference_backend import ReferenceBackend, dequantize
from tests.support.sequences import all_logits, capacity_for


@dataclass(frozen=True)
class Recording:
    path: Path
    tokens: list[int]
    transformers: np.ndarray
    llama_cpp: np.ndarray

    def values(self, name):
        """A tensor as (experts, rows, columns)."""
        tensor = ModelFile(self.path).tensors[name]
        return np.stack([dequantize(tensor, expert) for expert in range(tensor.experts)])

    def graph(self, keys=None, tensors=None):
        """The graph of the file with some keys (named without the architecture) and tensors changed. None removes."""
        file = ModelFile(self.path)
        values = dict(file.metadata) | {f"{file.architecture}.{key}": value for key, value in (keys or {}).items()}
        file.metadata = Metadata({key: value for key, value in values.items() if value is not None})
        changed = file.tensors | (tensors or {})
        file.tensors = {name: as_tensor(name, value) for name, value in changed.items() if value is not None}
        return build_graph(file)

    def exact_logits(self, graph, chunks=None):
        layout = StateLayout(graph)
        backend = ReferenceBackend(graph, layout, capacity_for(layout, len(self.tokens)), exact_cache=True)
        return all_logits(backend, layout, self.tokens, chunks)

    def error(self, keys=None, tensors=None):
        """How far the changed file's logits are from transformers'."""
        return np.abs(self.exact_logits(self.graph(keys, tensors)) - self.transformers).max()


def as_tensor(name, value):
    if isinstance(value, Tensor):
        return value
    values = np.array(value, np.float32, ndmin=3, order="C")
    return Tensor(name, "F32", values.shape[-1], values.view(np.uint8))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Unpacks a case's recording."""
    folder = tmp_path_factory.mktemp("recordings")

    @cache
    def unpack(name):
        path = folder / f"{name}.gguf"
        with np.load(RECORDINGS / f"{name}.npz") as archive:
            archive["gguf"].tofile(path)
            return Recording(path, archive["tokens"].tolist(), archive["transformers"], archive["llama_cpp"])

    return unpack
