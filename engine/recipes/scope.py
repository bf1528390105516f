"""What a recipe sees: the keys and weights of the whole model or of one layer, and the operators made from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.graph import Floats, Linear, Node, Norm
from pillion.engine.recipes.keys import Keys
from pillion.engine.recipes.weights import Weights

MOST_LAYERS = 1024
EPSILON = "attention.layer_norm_rms_epsilon"


def scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


@dataclass(frozen=True)
class Scope:
    keys: Keys
    weights: Weights
    index: int = 0

    @property
    def epsilon(self) -> float:
        return self.keys.real(EPSILON, lowest=1e-20, highest=1.0)

    @cached_property
    def layers(self) -> list[Scope]:
        """The layers of the main pass. The blocks after them, which predict further tokens, are skipped."""
        blocks = self.keys.count("block_count", highest=MOST_LAYERS)
        count = blocks - self.keys.count("nextn_predict_layers", 0, lowest=0, highest=blocks - 1)
        self.weights.skip(*(f"blk.{index}." for index in range(count, blocks)))
        if count < blocks and not any(name.startswith("blk.") for name in self.weights.untaken):
            raise ModelError("it holds only a multi-token prediction block; use the main model's file")
        return [
            Scope(self.keys.of_layer(index, (count, blocks)), self.weights.of_layer(index), index)
            for index in range(count)
        ]

    def linear(self, name: str, x: Node, rows: int) -> Node:
        """The matrix applied to `x`, with its scale and bias if it has them."""
        y: Node = Linear(x, self.weights.matrix(f"{name}.weight", x.width, rows))
        if f"{name}.scale" in self.weights:
            y = scaled(y, self.weights.floats(f"{name}.scale", 1).item())
        if f"{name}.bias" in self.weights:
            y += self.weights.floats(f"{name}.bias", rows)
        return y

    def norm(self, name: str, x: Node, size: int | None = None, *, before: float = 1, after: float = 1) -> Node:
        """after * norm(before * x) over each run of `size` values. Neither factor costs an operator."""
        weight: Floats = self.weights.floats(f"{name}.weight", size or x.width)
        return Norm(x, weight * np.float32(after), self.epsilon / before**2)
