"""Drivers are wrong sometimes, so a model's shaders are held against the CPU before their first use."""

from collections.abc import Iterator

import numpy as np

from pillion.engine.backend import Backend, Capacity, Span
from pillion.engine.gpu.program import FEW, SOME, ceiling
from pillion.engine.state_layout import PAGE_TOKENS
from pillion.vk.errors import VulkanError

_TOLERANCE = 0.25
"""Of the logits' spread. Rounding and a near tie between experts stay well below it, and a wrong kernel is near 1."""
_DEEP = 300  # a position at which attention is split


def agrees(backend: Backend, reference: Backend, capacity: Capacity, vocabulary_size: int) -> bool:
    """Both backends must be fresh. It uses their first pages and slot."""
    for spans in _trials(capacity, vocabulary_size):
        try:
            found = np.concatenate([backend.forward([span]).copy() for span in spans])
        except VulkanError:
            return False
        expected = np.concatenate([reference.forward([span]).copy() for span in spans])
        if not np.median((found - expected).std(axis=1) / expected.std(axis=1)) < _TOLERANCE:
            return False
    return True


def _trials(capacity: Capacity, vocabulary_size: int) -> Iterator[list[Span]]:
    """One sequence, with a few logits from each size of batch. It skips to `_DEEP` over pages of zeros."""
    room = min([capacity.context, *(pages * PAGE_TOKENS for pages in capacity.pages)])
    pages = [range(ceiling(room, PAGE_TOKENS))] * len(capacity.pages)
    tokens = np.random.default_rng(0).integers(min(vocabulary_size, 1000), size=min(room, 2 * _DEEP)).tolist()
    start = 0
    for sizes in ([SOME + 8], [FEW + 2], [FEW - 1], [1, 1, 1], None):
        if sizes is None:
            sizes, start = [1, 1, 1], _DEEP
        spans = []
        for size in sizes:
            if chunk := tokens[start : start + min(size, capacity.batch_tokens)]:
                spans.append(Span(chunk, start, pages, outputs=min(len(chunk), capacity.batch_outputs)))
                start += len(chunk)
        if spans:
            yield spans
