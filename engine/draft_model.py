"""A small model on the CPU that guesses a larger one's next tokens. It holds the state of one sequence."""

from collections.abc import Sequence
from os import fspath

from pillion.engine import cpu, portable
from pillion.engine.backend import Backend, Capacity, Span
from pillion.engine.cache.tree import common_length
from pillion.engine.errors import SettingError
from pillion.engine.events import Progress
from pillion.engine.model import ModelFile, resolve
from pillion.engine.recipes import build_graph
from pillion.engine.settings import Settings
from pillion.engine.state_layout import StateLayout, pages_for

_CHUNK = 256
_TOKENS_KEY = "tokenizer.ggml.tokens"


def find_draft(target: ModelFile, settings: Settings, progress: Progress | None) -> DraftModel | None:
    """The one that the settings name."""
    if not settings.draft:
        return None
    with ModelFile(resolve(fspath(settings.draft), progress)) as file:
        return DraftModel(file, target, settings, progress)


def draft_bytes(draft: DraftModel | None, shapes: Capacity) -> int:
    return draft.memory(shapes.context) if draft else 0


class DraftModel:
    """It can be sized before it is opened."""

    _backend: Backend

    def __init__(self, file: ModelFile, target: ModelFile, settings: Settings, progress: Progress | None) -> None:
        graph = build_graph(file)
        self._layout = StateLayout(graph, settings.cache_type)
        if self._layout.slot_bytes:
            raise SettingError("the draft model has recurrent state, which cannot step back; choose another")
        # Sizes of one family often differ in the tokens at the end.
        pairs = list(zip(file.metadata.texts(_TOKENS_KEY), target.metadata.texts(_TOKENS_KEY), strict=False))
        if any(own != other for own, other in pairs):
            raise SettingError("the draft model has another vocabulary than the model; choose one of the same family")
        self._shared_tokens = min(len(pairs), graph.vocabulary_size)
        self._weight_bytes = sum(tensor.data.nbytes for tensor in file.tensors.values())
        self._graph, self._threads, self._progress = graph, settings.threads or portable.default_threads(), progress
        self._read: list[int] = []

    def memory(self, context: int) -> int:
        state = pages_for(context) * sum(pool.page_bytes for pool in self._layout.pools)
        return self._weight_bytes + state + cpu.workspace_bytes(self._graph, self._capacity(context), self._threads)

    def open(self, context: int, vocabulary_size: int) -> None:
        self._shared_tokens = min(self._shared_tokens, vocabulary_size)
        self._pages = [range(pages_for(context))] * len(self._layout.pools)
        self._backend = cpu.open_cpu(self._graph, self._layout, self._capacity(context), self._threads, self._progress)

    def close(self) -> None:
        self._backend.close()

    def backlog(self, tokens: list[int]) -> int:
        """How many tokens it must read before it can guess the one after them."""
        return max(1, len(tokens) - common_length(self._read, tokens))

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """The likeliest next tokens. If it is over a chunk behind, it only reads one, so that no step takes long."""
        backlog = self.backlog(tokens)
        del self._read[len(tokens) - backlog :]
        guesses = [self._next_after(tokens[-backlog:][:_CHUNK])]
        if backlog > _CHUNK:
            return []
        while len(guesses) < count:
            guesses.append(self._next_after(guesses[-1:]))
        return guesses

    def _next_after(self, tokens: Sequence[int]) -> int:
        known = [min(token, self._shared_tokens - 1) for token in tokens]
        logits = self._backend.forward([Span(known, len(self._read), self._pages)])
        self._read += tokens
        return int(logits[0, : self._shared_tokens].argmax())

    def _capacity(self, context: int) -> Capacity:
        return Capacity(_CHUNK, 1, context, (pages_for(context),) * len(self._layout.pools), 0)
