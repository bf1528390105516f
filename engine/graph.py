"""The static graph that recipes build and backends run.

A node is both an operator and its result: one row of `width` float32 values for each token of a batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from pillion.engine.tensor import Tensor

Floats = NDArray[np.float32]


@dataclass_transform(frozen_default=True, eq_default=False)
def operator[Kind](kind: type[Kind]) -> type[Kind]:
    """Nodes are equal only to themselves, and printing one must not print the whole graph."""
    return dataclass(frozen=True, eq=False, repr=False)(kind)


class Node:
    @property
    def inputs(self) -> list[Node]:
        return [value for value in vars(self).values() if isinstance(value, Node)]

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    def __add__(self, other: Node | Floats | float) -> Node:
        return Add(self, _as_node(other))

    def __mul__(self, other: Node | Floats | float) -> Node:
        return Multiply(self, _as_node(other))


def _as_node(value: Node | Floats | float) -> Node:
    return value if isinstance(value, Node) else Constant(np.asarray(value, np.float32).reshape(-1))


@operator
class Constant(Node):
    """The same row for every token. It is only ever the second input of `Add` or `Multiply`."""

    values: Floats

    @cached_property
    def width(self) -> int:
        return self.values.size


@operator
class Embedding(Node):
    """The token's row of `table`."""

    table: Tensor

    @cached_property
    def width(self) -> int:
        return self.table.columns


@operator
class Add(Node):
    """`other` is as wide as `x`, or one value wide."""

    x: Node
    other: Node


@operator
class Multiply(Node):
    """`other` is as wide as `x`, or one value wide."""

    x: Node
    other: Node


@operator
class Activation(Node):
    """`gelu` is the tanh approximation."""

    x: Node
    function: Literal["silu", "gelu", "sigmoid", "tanh", "softplus", "exp"]


@operator
class Columns(Node):
    """`runs` runs of `size` values, side by side; run i is taken from column `start + i * stride`."""

    x: Node
    start: int
    size: int
    runs: int = 1
    stride: int = 0

    @cached_property
    def width(self) -> int:
        return self.size * self.runs


@operator
class Norm(Node):
    """Each run of `weight.size` values becomes x / sqrt(mean(x^2) + epsilon) * weight."""

    x: Node
    weight: Floats
    epsilon: float


@operator
class Linear(Node):
    x: Node
    weight: Tensor

    @cached_property
    def width(self) -> int:
        return self.weight.rows


@dataclass(frozen=True)
class Rotation:
    """Pair i of a head turns by position * frequencies[i] radians and is scaled by `magnitude`.

    Adjacent pairs are (2i, 2i + 1), others (i, i + len(frequencies)). Later dimensions are left alone.
    """

    frequencies: tuple[float, ...]
    adjacent: bool
    magnitude: float = 1.0


@operator
class Rotary(Node):
    x: Node
    head_size: int
    rotation: Rotation


@operator
class KeyValues(Node):
    """State: stores each token's keys and values in pages. Only `Attention` reads it, and several may.

    With a `window`, a query sees that many positions, counting its own.
    """

    keys: Node
    values: Node
    heads: int
    window: int | None = None

    @property
    def head_size(self) -> int:
        return self.keys.width // self.heads


@operator
class Attention(Node):
    """Causal softmax(scale * q k) v. Consecutive query heads share one stored head."""

    queries: Node
    cache: KeyValues
    scale: float


@operator
class Route(Node):
    """Picks the `used` experts with the largest logits, and weights them by the softmax over those picked.

    Ties go to the lower index. Only `ExpertLinear` and `Mix` read it. Its row holds the experts' numbers as int32,
    best first, and then their weights.
    """

    logits: Node
    used: int

    @cached_property
    def width(self) -> int:
        return 2 * self.used


@operator
class ExpertLinear(Node):
    """The picked experts' outputs, side by side. `x` is one input for all of them, or theirs side by side.

    With `scales`, each expert's output is multiplied by its own factor.
    """

    x: Node
    route: Route
    weight: Tensor
    scales: Floats | None = None

    @cached_property
    def width(self) -> int:
        return self.route.used * self.weight.rows


@operator
class Mix(Node):
    """The weighted sum of the picked experts' outputs."""

    x: Node
    route: Route

    @cached_property
    def width(self) -> int:
        return self.x.width // self.route.used


@operator
class Convolution(Node):
    """State: a causal convolution of each channel. `taps` is (taps, channels); the last meets the current token."""

    x: Node
    taps: Floats


@operator
class DeltaNet(Node):
    """State: the gated delta rule, with one `head_size` square matrix S per value head.

    `queries` and `keys` arrive normalised and scaled; value head h uses their head h mod key heads.
    `strength` and `decay` hold one value per value head. For each token:
    S = decay S;  S += k (strength (v - S^T k))^T;  the result is S^T q.
    """

    values: Node
    queries: Node
    keys: Node
    strength: Node
    decay: Node
    head_size: int


@dataclass(frozen=True, eq=False)
class Graph:
    logits: Node
    trained_context: int

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, after its inputs."""
        ordered: dict[Node, None] = {}
        path: list[tuple[Node, Iterator[Node]]] = [(self.logits, iter(self.logits.inputs))]
        while path:
            node, inputs = path[-1]
            if pending := next((each for each in inputs if each not in ordered), None):
                path.append((pending, iter(pending.inputs)))
            else:
                ordered[node] = None
                path.pop()
        return list(ordered)

    @cached_property
    def operators(self) -> list[Node]:
        """The nodes that a device computes."""
        return [node for node in self.nodes if not isinstance(node, Constant)]

    @cached_property
    def feeding_state(self) -> set[Node]:
        """The nodes that every token must pass through. The rest run only for tokens that need logits."""
        needed: set[Node] = set()
        for node in reversed(self.nodes):
            if node in needed or isinstance(node, KeyValues | Convolution | DeltaNet):
                needed.update((node, *node.inputs))
        return needed

    @property
    def vocabulary_size(self) -> int:
        return self.logits.width

    @cached_property
    def weight_bytes_per_token(self) -> int:
        return sum(map(weight_bytes_read, self.nodes))


def weight_bytes_read(node: Node) -> int:
    """For one token: only the picked experts, and one row of an embedding."""
    match node:
        case Linear(weight=weight):
            return weight.data.nbytes
        case ExpertLinear(weight=weight, route=route):
            return int(weight.data[0].nbytes) * route.used
        case Embedding(table=table):
            return int(table.data[0, 0].nbytes)
    return 0
