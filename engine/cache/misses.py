"""Tells the user why a prompt was not found in the cache."""

from collections.abc import Sequence

from pillion.engine.cache.prefix_cache import Match
from pillion.engine.cache.tree import Lookup
from pillion.engine.events import CacheMiss
from pillion.engine.state_layout import PAGE_TOKENS


def leaves_a_reply(lookup: Lookup) -> bool:
    """Whether the prompt parts from tokens that the model generated, and not from another prompt."""
    return lookup.nearest is not None and lookup.shared >= lookup.nearest.prompt_tokens


def diverges(lookup: Lookup, prompt_tokens: int) -> bool:
    """Whether the prompt and its nearest cached one both go on after what they share."""
    continued = lookup.nearest is not None and lookup.shared % PAGE_TOKENS < len(lookup.nearest.tokens)
    return continued and lookup.shared < prompt_tokens


def explain_miss(match: Match, tokens: Sequence[int], system_tokens: int) -> CacheMiss | None:
    """None if the prompt only adds to a cached one, and all of that was reused."""
    lookup = match.lookup
    start = (len(lookup.path) - 1) * PAGE_TOKENS
    reasons = []
    if hash(tuple(tokens[start : start + PAGE_TOKENS])) in lookup.path[-1].evicted:
        reasons.append("what followed was cached once, but has been evicted")
    elif not lookup.shared:
        reasons.append("no cached prompt starts like this one")
    elif diverges(lookup, len(tokens)):
        if leaves_a_reply(lookup):
            reasons.append("the prompt differs here from the reply as it was generated")
        else:
            part = "system prompt" if lookup.shared < system_tokens else "prompt"
            reasons.append(f"the {part} differs here from the nearest one cached")
    if match.position < min(lookup.shared, len(tokens) - 1):
        where = f"the last one before is at token {match.position}" if match.position else "there is none before"
        reasons.append(f"this model resumes only at checkpoints, and {where}")
    return CacheMiss(lookup.shared, "; ".join(reasons)) if reasons else None
