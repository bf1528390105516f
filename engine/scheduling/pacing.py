"""How many prompt tokens go into a step, from how long earlier steps took."""

from dataclasses import dataclass

from pillion.engine.graph import Graph, Route

_ALONE_SECONDS = 0.4  # a request that arrives meanwhile waits this long for its turn
_SOLE_USER_SECONDS = 1.0  # with one seat, only a cancel can be waiting
_SHARED_SECONDS = 0.12  # replies are streaming, and stand still for the step
_LEAST_SHARED = 32
_LEAST_MEASURED = 16
_TILE = 16
_EFFICIENT_TOKENS = 64
_EFFICIENT_TOKENS_PER_EXPERT = 16
_GUESSED_WEIGHT_BYTES_PER_SECOND = 100e9


@dataclass
class Pacer:
    most: int
    efficient: int  # with fewer tokens, a step spends much of its time fetching weights
    alone_seconds: float
    seconds_per_token: float  # a guess, until the first step is measured

    def allowance(self, streaming: int) -> int:
        """The prompt tokens to put beside `streaming` replies."""
        seconds, least = (_SHARED_SECONDS, _LEAST_SHARED) if streaming else (self.alone_seconds, self.efficient)
        tokens = int(seconds / self.seconds_per_token) // _TILE * _TILE
        return min(max(tokens, least), self.most - streaming)

    def record(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= _LEAST_MEASURED and seconds > 0:
            self.seconds_per_token = seconds / prompt_tokens


def first_pacer(graph: Graph, batch_tokens: int, parallel: int) -> Pacer:
    sparsity = max((node.logits.width // node.used for node in graph.nodes if isinstance(node, Route)), default=1)
    return Pacer(
        most=batch_tokens,
        efficient=max(_EFFICIENT_TOKENS, _EFFICIENT_TOKENS_PER_EXPERT * sparsity),
        alone_seconds=_ALONE_SECONDS if parallel > 1 else _SOLE_USER_SECONDS,
        seconds_per_token=graph.weight_bytes_per_token / _GUESSED_WEIGHT_BYTES_PER_SECOND,
    )


def even_chunk(remaining: int, allowance: int) -> int:
    """The first of the fewest equal chunks, so that a prompt does not end in a small and wasteful one."""
    chunks = -(-remaining // allowance)
    return min(-(-remaining // (chunks * _TILE)) * _TILE, allowance, remaining)
