"""Runs one sequence through any backend."""

from itertools import cycle

import numpy as np

from pillion.engine.backend import Capacity, Span
from pillion.engine.state_layout import PAGE_TOKENS


def capacity_for(layout, tokens):
    """Room for one sequence of this many tokens, in one batch if need be, with logits for all."""
    return Capacity(tokens, tokens, tokens, (-(-tokens // PAGE_TOKENS),) * len(layout.pools), slots=1)


def all_logits(backend, layout, tokens, chunks=None):
    """The logits after every token. `chunks` is a batch size, or sizes to cycle through; by default one batch.

    Pages are used in reverse order, and those behind a window are withheld, as the engine may do.
    """
    sizes = cycle(np.atleast_1d(chunks or len(tokens)).tolist())
    last_page = (len(tokens) - 1) // PAGE_TOKENS
    rows, start = [], 0
    while start < len(tokens):
        chunk = list(tokens[start : start + next(sizes)])
        end = start + len(chunk)
        pages = []
        for pool in layout.pools:
            first_seen = (start - pool.window + 1) // PAGE_TOKENS if pool.window else 0
            pages.append([last_page - i if i >= first_seen else -1 for i in range(-(-end // PAGE_TOKENS))])
        rows.append(backend.forward([Span(chunk, start, pages, outputs=len(chunk))]).copy())
        start = end
    return np.concatenate(rows)
