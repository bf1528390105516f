"""Which device runs each of a model's parts, in prefill and in decode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pillion.engine.backend import Capacity

Where = Literal["cpu", "gpu", "streamed"]
"""A streamed part runs on the GPU, and its weights are brought there for each step."""

STAGED_LOADS = 2  # of streamed weights: the CPU fills one buffer while the GPU reads the other
_LEAST_GPU_SHARE = 128  # tokens; with fewer, its tiles are half empty


@dataclass(frozen=True)
class Placement:
    parts: tuple[Where, ...]  # numbered as in `Parts`
    cpu_share: float = 0  # of a step's tokens, which the CPU takes through the whole model meanwhile

    @staticmethod
    def of(embedding: Where, attention: Sequence[Where], feed_forward: Sequence[Where], output: Where) -> Placement:
        layers = (where for layer in zip(attention, feed_forward, strict=True) for where in layer)
        return Placement((embedding, *layers, output))

    @staticmethod
    def all_on(where: Where, layers: int) -> Placement:
        return Placement((where,) * (2 * layers + 2))

    @property
    def attention(self) -> tuple[Where, ...]:
        return self.parts[1:-1:2]

    @property
    def feed_forward(self) -> tuple[Where, ...]:
        return self.parts[2:-1:2]

    @property
    def rows(self) -> tuple[tuple[Where, ...], tuple[Where, ...]]:
        return self.attention, self.feed_forward

    @property
    def uses_gpu(self) -> bool:
        return set(self.parts) != {"cpu"}

    def on(self, *wheres: Where) -> set[int]:
        return {number for number, where in enumerate(self.parts) if where in wheres}

    @property
    def on_cpu(self) -> set[int]:
        return set(range(len(self.parts))) if self.cpu_share else self.on("cpu")


@dataclass(frozen=True)
class Switch:
    """Which of two placements a step's spans take. The last three bound what following the first may cost."""

    prompt_tokens: int = 32  # a request with this many to compute is read by the prefill placement
    least_prefill: int = 32  # a step with fewer such tokens leaves them to the decode placement
    most_decode: int = 32  # a step with more of the other tokens gives them to the prefill placement
    least_apart: int = 1  # with fewer prefill tokens, the others join them and take no turn of their own


@dataclass(frozen=True)
class Plan:
    prefill: Placement
    decode: Placement
    threads: int
    batch_tokens: int = 512  # the most in one step
    switch: Switch = Switch()
    pinned: bool = False  # the streamed weights stay in host memory from which a discrete card takes them itself

    @staticmethod
    def steady(placement: Placement, threads: int, batch_tokens: int = 512) -> Plan:
        return Plan(placement, placement, threads, batch_tokens)

    @property
    def uses_gpu(self) -> bool:
        return self.prefill.uses_gpu or self.decode.uses_gpu

    @property
    def resident(self) -> set[int]:
        """The parts whose weights stay in the GPU's memory."""
        return self.prefill.on("gpu") | self.decode.on("gpu")

    @property
    def on_cpu(self) -> set[int]:
        return self.prefill.on_cpu | self.decode.on_cpu

    @property
    def pinned_parts(self) -> set[int]:
        return self.prefill.on("streamed") if self.pinned else set()

    @property
    def shares_state(self) -> bool:
        """Both devices run some layer's attention, so the GPU's state lies in memory that the CPU reads."""
        attention_parts = range(1, len(self.prefill.parts) - 1, 2)
        return not (self.resident & self.on_cpu).isdisjoint(attention_parts)

    @property
    def least_chunk(self) -> int:
        """Of a prompt read alone. Less would waste streamed weights or the GPU's tiles, or miss the switch."""
        if self.prefill.on("streamed"):
            return self.batch_tokens
        switching = 1 if self.prefill == self.decode else max(self.switch.prompt_tokens, self.switch.least_prefill)
        return max(switching, int(_LEAST_GPU_SHARE / (1 - self.prefill.cpu_share)) if self.prefill.cpu_share else 1)

    def decode_tokens(self, capacity: Capacity) -> int:
        """The most in a step of the decode placement, if the prefill's is another."""
        most = max(capacity.batch_outputs, self.switch.most_decode + self.switch.least_prefill - 1)
        return min(capacity.batch_tokens, most)
