"""What the harness needs to know of a model file: its identity, its tokens, and the bytes that a token reads."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pillion.engine.graph import Graph
from pillion.engine.model import ModelFile, resolve
from pillion.engine.recipes import build_graph
from pillion.engine.state_layout import PAGE_TOKENS, StateLayout
from pillion.engine.text import Tokenizer


@dataclass(frozen=True)
class Traffic:
    """The bytes that decoding one token must read."""

    weight_bytes: int
    recurrent_bytes: int
    cache_pools: tuple[tuple[int | None, int], ...]  # the window, and the bytes per position

    @classmethod
    def of(cls, graph: Graph, layout: StateLayout) -> Traffic:
        pools = tuple((pool.window, pool.page_bytes // PAGE_TOKENS) for pool in layout.pools)
        return cls(graph.weight_bytes_per_token, layout.slot_bytes, pools)

    def bytes_at(self, depth: float) -> float:
        cache = sum(size * min(depth, window or depth) for window, size in self.cache_pools)
        return self.weight_bytes + self.recurrent_bytes + cache


@dataclass(frozen=True)
class ModelFacts:
    title: str
    sha256: dict[str, str]  # by shard
    traffic: Traffic


class Model:
    def __init__(self, name: str) -> None:
        self._file = ModelFile(resolve(name))
        self.path: Path = self._file.path
        self.graph = build_graph(self._file)
        self.random_weights = str(self._file.metadata.get("general.name", "")).startswith("random-weight")
        self.title = self.path.name.removesuffix(".gguf") + (" (random weights)" if self.random_weights else "")

    @cached_property
    def facts(self) -> ModelFacts:
        """Hashing reads the whole file, which leaves it in the page cache for every engine alike."""
        hashes = {path.name: _sha256(path) for path in self._file.paths}
        traffic = Traffic.of(self.graph, StateLayout(self.graph))
        return ModelFacts(self.title, hashes, traffic)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file.metadata)

    def count_prompt(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def count_piece(self, text: str) -> int:
        """The tokens in one streamed event. A model may well choose a token that the tokenizer would split."""
        return 1 if text.encode() in self._pieces else len(self.tokenizer.encode(text, add_bos=False))

    @cached_property
    def _pieces(self) -> set[bytes]:
        return {self.tokenizer.piece(token) for token in range(self.tokenizer.size)}


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
