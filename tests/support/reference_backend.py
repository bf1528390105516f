"""The graph's operators in plain NumPy: slow, readable, and the oracle for the real backends.

Spans run one after another, each through the whole graph. Sums are in float32 in NumPy's order, so results agree
with other backends, and across chunk sizes, to rounding and not to the bit.
"""

import gguf
import numpy as np

from pillion.engine import graph as g
from pillion.engine.state_layout import KEY_LANES, PAGE_TOKENS

ACTIVATIONS = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * ACTIVATIONS["sigmoid"](x),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "exp": np.exp,
}
SCALE_RUN = 32


def dequantize(tensor, expert=0, rows=slice(None)):
    data = np.ascontiguousarray(tensor.data[expert, rows])
    return gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.format]).astype(np.float32, copy=False)


class ReferenceBackend:
    """With `exact_cache`, keys and values are kept unrounded; its pages are then not in the state layout's sizes."""

    name = "reference"

    def __init__(self, graph, layout, capacity, *, exact_cache=False):
        self.graph, self.layout, self.capacity = graph, layout, capacity
        assert not exact_cache or layout.cache_type == "f16"
        self.cache_type = "f32" if exact_cache else layout.cache_type
        self.growth = 2 if exact_cache else 1
        self.pools = [
            np.zeros((pages, self.growth * pool.page_bytes), np.uint8)
            for pool, pages in zip(layout.pools, capacity.pages, strict=True)
        ]
        self.slots = np.zeros((capacity.slots, layout.slot_bytes), np.uint8)
        self.matrices = {}

    def forward(self, spans):
        capacity = self.capacity
        assert sum(len(span.tokens) for span in spans) <= capacity.batch_tokens
        assert max(len(spans), sum(span.outputs for span in spans)) <= capacity.batch_outputs
        assert all(span.start + len(span.tokens) <= capacity.context for span in spans)
        assert all(span.outputs <= len(span.tokens) for span in spans)
        return np.concatenate([self.run(span)[self.graph.logits][len(span.tokens) - span.outputs :] for span in spans])

    def peaks(self):
        return None

    def run(self, span):
        """Every node's result for one span, which shows where another backend first goes wrong."""
        if span.start == 0 and self.layout.slot_bytes:
            self.slots[span.slot] = 0
        results = {}
        for node in self.graph.nodes:
            results[node] = self.evaluate(node, span, *(results[each] for each in node.inputs))
        return results

    def evaluate(self, node, span, *inputs):
        tokens = len(span.tokens)
        match node, inputs:
            case g.Constant(), ():
                return node.values
            case g.Embedding(), ():
                return dequantize(node.table, rows=list(span.tokens))
            case g.Add(), (x, other):
                return x + other
            case g.Multiply(), (x, other):
                return x * other
            case g.Activation(), (x,):
                return ACTIVATIONS[node.function](x)
            case g.Columns(), (x,):
                starts = [node.start + run * node.stride for run in range(node.runs)]
                return np.hstack([x[:, start : start + node.size] for start in starts])
            case g.Norm(), (x,):
                runs = x.reshape(tokens, -1, node.weight.size)
                rms = np.sqrt(np.mean(runs**2, axis=-1, keepdims=True) + node.epsilon)
                return (runs / rms * node.weight).reshape(tokens, -1)
            case g.Linear(), (x,):
                return x @ self.matrix(node.weight).T
            case g.Rotary(), (x,):
                return rotate(x.reshape(tokens, -1, node.head_size), span.start, node.rotation).reshape(tokens, -1)
            case g.KeyValues(), (keys, values):
                return self.store(node, span, keys, values)
            case g.Attention(), (queries, cache):
                return attend(node, span, queries, *cache)
            case g.Route(), (logits,):
                picked = np.argsort(-logits, axis=-1, kind="stable")[:, : node.used]
                return picked, softmax(np.take_along_axis(logits, picked, axis=-1))
            case g.ExpertLinear(), (x, (picked, _)):
                return self.expert_linear(node, x, picked)
            case g.Mix(), (x, (_, shares)):
                return np.einsum("te,ted->td", shares, x.reshape(tokens, node.route.used, -1))
            case g.Convolution(), (x,):
                return convolve(node.taps, self.state(node, span, len(node.taps) - 1, node.width), x)
            case g.DeltaNet(), _:
                size = node.head_size
                return delta_rule(self.state(node, span, node.width // size, size, size), *inputs)
        raise NotImplementedError(type(node).__name__)

    def matrix(self, tensor, expert=0):
        if (tensor, expert) not in self.matrices:
            self.matrices[tensor, expert] = dequantize(tensor, expert)
        return self.matrices[tensor, expert]

    def expert_linear(self, node, x, picked):
        columns = node.weight.columns
        x = np.broadcast_to(x.reshape(len(x), -1, columns), (*picked.shape, columns))
        result = np.empty((*picked.shape, node.weight.rows), np.float32)
        for expert in np.unique(picked):
            scale = 1 if node.scales is None else node.scales[expert]
            result[picked == expert] = x[picked == expert] @ self.matrix(node.weight, expert).T * scale
        return result.reshape(len(x), -1)

    def state(self, node, span, *shape):
        return self.slots[span.slot, self.layout.offsets[node] :].view(np.float32)[: np.prod(shape)].reshape(shape)

    def store(self, node, span, keys, values):
        """Writes the span's keys and values, and returns all that it can see: (first position, keys, values)."""
        pool, end = self.layout.pool_of(node), span.start + len(span.tokens)
        first = max(0, span.start - node.window + 1) if node.window else 0
        offset, plane_bytes = self.growth * self.layout.offsets[node], self.growth * self.layout.plane_bytes(node)
        new = [x.reshape(-1, node.heads, node.head_size) for x in (keys, values)]
        seen = np.empty((2, end - first, node.heads, node.head_size), np.float32)
        for number in range(first // PAGE_TOKENS, (end - 1) // PAGE_TOKENS + 1):
            page = span.pages[pool][number]
            assert page >= 0
            planes = self.pools[pool][page, offset:][: node.heads * 2 * plane_bytes].reshape(node.heads, 2, -1)
            positions = np.arange(max(first, number * PAGE_TOKENS), min(end, (number + 1) * PAGE_TOKENS))
            fresh = positions[positions >= span.start]
            for part, lanes in enumerate((KEY_LANES, 1)):
                plane = Plane(planes[:, part], node.head_size, lanes, self.cache_type)
                plane.write(fresh % PAGE_TOKENS, new[part][fresh - span.start])
                seen[part, positions - first] = plane.read(positions % PAGE_TOKENS)
        return first, *seen

    def copy_page(self, pool, source, target):
        self.pools[pool][target] = self.pools[pool][source]

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def read_page(self, pool, page):
        return self.pools[pool][page]

    def read_pages(self, pool, pages):
        return [self.read_page(pool, page) for page in pages]

    def write_page(self, pool, page, data):
        self.pools[pool][page] = data

    def read_slot(self, slot):
        return self.slots[slot]

    def write_slot(self, slot, data):
        self.slots[slot] = data

    def close(self):
        self.matrices.clear()


class Plane:
    """One layer's keys, or its values, in a page. Reads and writes are (positions, heads, head size)."""

    def __init__(self, data, size, lanes, cache_type):
        dtype = np.dtype({"f32": np.float32, "f16": np.float16, "q8_0": np.int8}[cache_type])
        end = PAGE_TOKENS * size * dtype.itemsize
        self.lanes = lanes
        self.numbers = data[:, :end].view(dtype).reshape(len(data), -1, size, lanes)
        self.scales = None
        if cache_type == "q8_0":
            self.scales = data[:, end:].view(np.float16).reshape(len(data), -1, PAGE_TOKENS)

    def write(self, positions, x):
        if self.scales is not None:
            runs = x.reshape(*x.shape[:2], x.shape[2] // SCALE_RUN, SCALE_RUN)
            scales = np.abs(runs).max(axis=-1, keepdims=True) / 127
            x = np.rint(runs / np.where(scales == 0, 1, scales)).reshape(x.shape)
            self.scales[:, :, positions] = scales[..., 0].transpose(1, 2, 0)
        self.numbers[:, positions // self.lanes, :, positions % self.lanes] = x

    def read(self, positions):
        x = self.numbers[:, positions // self.lanes, :, positions % self.lanes].astype(np.float32)
        if self.scales is not None:
            x *= self.scales[:, :, positions].transpose(2, 0, 1).repeat(SCALE_RUN, axis=-1)
        return x


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def rotate(heads, start, rotation):
    pairs = len(rotation.frequencies)
    angles = np.arange(start, start + len(heads))[:, None, None] * np.array(rotation.frequencies)
    cosine, sine = np.cos(angles) * rotation.magnitude, np.sin(angles) * rotation.magnitude
    if rotation.adjacent:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    result = heads.copy()
    result[..., first] = heads[..., first] * cosine - heads[..., second] * sine
    result[..., second] = heads[..., first] * sine + heads[..., second] * cosine
    return result


def attend(node, span, queries, first, keys, values):
    tokens, cache = len(queries), node.cache
    grouped = queries.reshape(tokens, cache.heads, -1, cache.head_size).transpose(1, 2, 0, 3)
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] * np.float32(node.scale)
    age = np.arange(span.start, span.start + tokens)[:, None] - np.arange(first, first + len(keys))
    visible = (age >= 0) & (age < (cache.window or np.inf))
    attended = softmax(np.where(visible, scores, -np.inf)) @ values.transpose(1, 0, 2)[:, None]
    return attended.transpose(2, 0, 1, 3).reshape(tokens, -1)


def convolve(taps, history, x):
    inputs = np.concatenate([history, x])
    history[:] = inputs[len(x) :]
    return sum(tap * inputs[i : i + len(x)] for i, tap in enumerate(taps))


def delta_rule(state, values, queries, keys, strength, decay):
    heads, size, _ = state.shape
    key_head = np.arange(heads) % (keys.shape[1] // size)
    result = np.empty_like(values)
    for t in range(len(values)):
        query, key = queries[t].reshape(-1, size)[key_head], keys[t].reshape(-1, size)[key_head]
        state *= decay[t, :, None, None]
        error = values[t].reshape(heads, size) - np.einsum("hkv,hk->hv", state, key)
        state += key[:, :, None] * (strength[t, :, None] * error)[:, None, :]
        result[t] = np.einsum("hkv,hk->hv", state, query).reshape(-1)
    return result
