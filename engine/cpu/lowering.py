"""Turns the graph's nodes into the CPU's operators."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pillion.engine import graph as nodes
from pillion.engine.batch import Batch
from pillion.engine.cpu.kernels import attention, attention_plan, experts, pages, recurrent, rowwise
from pillion.engine.cpu.kernels.attention_tiles import result_bytes
from pillion.engine.cpu.program import Buffer, Call, Program
from pillion.engine.graph import Floats, Graph, Node
from pillion.engine.state import Bytes, State
from pillion.engine.tensor import Tensor
from pillion.quant import matmul
from pillion.quant.dequantise import DequantiseArguments, dequantise
from pillion.quant.formats import FORMATS
from pillion.quant.operand import Bfloat16Operand, Operand, OperandArguments, operand_for
from pillion.quant.simd.functions import LOG2_E
from pillion.quant.simd.isa import Isa
from pillion.quant.simd.values import LANES

_NO_WINDOW = 1 << 30
_MOST_PARTIALS = 512
_JOB_INPUT_BYTES = 640 << 10
_LEAST_JOB_TOKENS = 128  # each job unpacks the weights again, which costs as much as a few tokens


class TokenSet:
    """The batch's first rows: all of them, or those that need logits."""

    def __init__(self, most: int, count: Any) -> None:
        self.most, self.count = most, Buffer(4, array=count)
        self.entries = Buffer.holding(np.stack([np.arange(most), np.zeros(most)], axis=1).astype(np.int32))
        self._count, self._planned = count, 0
        self._jobs: dict[int, NDArray[np.int32]] = {}

    def jobs(self, input_bytes: int) -> Buffer:
        """A dense matrix takes the rows in jobs whose inputs stay in the second-level cache as its panels pass."""
        size = max(_LEAST_JOB_TOKENS, _JOB_INPUT_BYTES // input_bytes)
        table = self._jobs.setdefault(size, np.zeros(1 + 3 * -(-self.most // size), np.int32))
        return Buffer(table.nbytes, array=table)

    def refresh(self) -> None:
        count = int(self._count[0])
        if count == self._planned:
            return
        self._planned = count
        for size, table in self._jobs.items():
            table[0] = jobs = -(-count // size)
            for job in range(jobs):
                first, stop = count * job // jobs, count * (job + 1) // jobs
                table[3 * job + 2], table[3 * job + 3] = first, stop - first


class Lowering:
    """`moved` has, by their identity, the tensors that are to be read elsewhere than in the file."""

    def __init__(
        self,
        graph: Graph,
        states: Sequence[State],
        moved: Mapping[Hashable, Bytes],
        batch: Batch,
        threads: int,
        isa: Isa,
    ) -> None:
        self._graph, self._states, self._moved, self._batch, self._isa = graph, states, moved, batch, isa
        self._capacity = capacity = batch.capacity
        self._cache_type = states[0].layout.cache_type
        self.program = Program(threads)
        self.every_token = TokenSet(capacity.batch_tokens, batch.row_count)
        self.outputs = TokenSet(capacity.batch_outputs, batch.output_count)
        self._one, self._spans = Buffer.holding(np.ones(1, np.int32)), Buffer(4, array=batch.span_count)
        self._positions, self._order = batch.positions.ctypes.data, batch.order.ctypes.data
        self._buffers: dict[Node, Buffer] = {}
        self._shared: dict[Hashable, Any] = {}

    def lower(self, stretches: Sequence[Sequence[Node]], exchange: Mapping[Node, Floats]) -> Program:
        self._buffers.update({node: Buffer(4 * node.width, array=rows) for node, rows in exchange.items()})
        for stretch in stretches:
            self.program.begin_segment()
            for node in stretch:
                self._lower(node)
        self.program.arrange()
        self._shared.clear()  # its keys refer back to this object, and the cycle would keep a closed engine's state
        return self.program

    def _lower(self, node: Node) -> None:
        width = node.width
        match node:
            case nodes.Embedding(table=table):
                source = (self._data(table).ctypes.data, table.data.shape[2], self._batch.tokens.ctypes.data)
                self._map(node, Call(dequantise(table.format), DequantiseArguments, *source))
            case nodes.Add(other=other) | nodes.Multiply(other=other):
                kernel = rowwise.arithmetic("add" if isinstance(node, nodes.Add) else "mul", other.width == 1)
                self._map(node, Call(kernel, rowwise.PairArguments, width))
            case nodes.Activation(function=function):
                self._map(node, Call(rowwise.activation(function), rowwise.MapArguments, width))
            case nodes.Columns(start=start, size=size, runs=runs, stride=stride):
                self._map(node, Call(rowwise.columns(), rowwise.ColumnsArguments, start, size, runs, stride))
            case nodes.Norm(weight=weight, epsilon=epsilon):
                call = Call(rowwise.norm(), rowwise.NormArguments, width, weight.size, 1 / weight.size, epsilon)
                self._map(node, call, Buffer.holding(weight))
            case nodes.Rotary(head_size=head_size, rotation=rotation):
                kernel = rowwise.rotary(head_size, len(rotation.frequencies), rotation.adjacent)
                self._map(node, Call(kernel, rowwise.PairArguments, width), self._once(self._angles, rotation))
            case nodes.Route(logits=logits, used=used):
                self._map(node, Call(experts.route(), experts.RouteArguments, logits.width, used))
            case nodes.Mix(route=route):
                self._map(node, Call(experts.mix(route.used), experts.MixArguments, width))
            case nodes.Linear() | nodes.ExpertLinear():
                self._matrix(node)
            case nodes.KeyValues():
                self._store(node)
            case nodes.Attention():
                self._attention(node)
            case nodes.Convolution():
                self._convolution(node)
            case nodes.DeltaNet():
                self._delta_net(node)
            case _:
                raise TypeError(f"the CPU has no operator for {type(node).__name__}")

    def _data(self, tensor: Tensor) -> Bytes:
        return self._moved.get(tensor.identity, tensor.data)

    def _state_of(self, node: Node) -> State:
        return next(state for state in self._states if node in state.layout.offsets)

    def _tokens(self, node: Node) -> TokenSet:
        return self.every_token if node in self._graph.feeding_state else self.outputs

    def _buffer(self, node: Node) -> Buffer:
        if node not in self._buffers:
            constant = isinstance(node, nodes.Constant) and Buffer.holding(node.values)
            self._buffers[node] = constant or Buffer(4 * node.width, self._tokens(node).most)
        return self._buffers[node]

    def _inputs(self, node: Node) -> list[Buffer]:
        return [self._buffer(each) for each in node.inputs]

    def _once[Made](self, make: Callable[..., Made], *key: Hashable) -> Made:
        """What several nodes need, such as the quantised input of three projections, is made for the first."""
        if (make, key) not in self._shared:
            self._shared[make, key] = make(*key)
        return cast(Made, self._shared[make, key])

    def _map(self, node: Node, call: Call, *extra: Buffer) -> None:
        self.program.add_by_row(call, [self._buffer(node)], [*self._inputs(node), *extra], self._tokens(node).count)

    def _angles(self, rotation: nodes.Rotation) -> Buffer:
        turns = [round(each / (2 * math.pi) * 2**64) for each in rotation.frequencies]
        pairs = np.array([[-each % 2**64 for each in turns], [each % 2**64 for each in turns]], np.uint64)
        dimensions = -(-pairs.size // LANES) * LANES
        signed = np.pad((pairs.T if rotation.adjacent else pairs).ravel(), (0, dimensions - pairs.size))
        table = Buffer(8 * dimensions, self.every_token.most)
        call = Call(rowwise.angles(), rowwise.AnglesArguments, self._positions, dimensions, rotation.magnitude)
        self.program.add_by_row(call, [table], [Buffer.holding(signed)], self.every_token.count)
        return table

    def _prepared(self, node: Node, operand: Operand | Bfloat16Operand) -> Buffer:
        target = Buffer(operand.row_bytes(node.width), self._tokens(node).most)
        call = Call(operand.kernel(), OperandArguments, node.width)
        self.program.add_by_row(call, [target], [self._buffer(node)], self._tokens(node).count)
        return target

    def _sorted(self, route: nodes.Route, tokens: TokenSet) -> tuple[Buffer, Buffer]:
        count = route.logits.width
        jobs, entries = Buffer(4 + 12 * count), Buffer(8 * tokens.most * route.used)
        reads = [self._buffer(route), tokens.count, self.program.reserve_scratch(4 * count)]
        call = Call(experts.sort_by_expert(), experts.SortArguments, count, route.used)
        self.program.add_wide(call, [jobs, entries], reads, self._one)
        return jobs, entries

    def _ones(self, count: int) -> Buffer:
        return Buffer.holding(np.ones(count, np.float32))

    def _matrix(self, node: nodes.Linear | nodes.ExpertLinear) -> None:
        weight, tokens = node.weight, self._tokens(node)
        source, part_bytes = self._buffer(node.x), 4 * weight.columns
        if operand := operand_for(FORMATS[weight.format], self._isa):
            source, part_bytes = self._once(self._prepared, node.x, operand), operand.row_bytes(weight.columns)
        jobs, entries, scales = tokens.jobs(part_bytes), tokens.entries, self._once(self._ones, weight.experts)
        if isinstance(node, nodes.ExpertLinear):
            jobs, entries = self._once(self._sorted, node.route, tokens)
            scales = scales if node.scales is None else Buffer.holding(node.scales)
        # Routes from another device may name one expert twice, so a job can hold every entry.
        most_entries, row_bytes = tokens.most * node.width // weight.rows, weight.data.shape[2]
        scratch = self.program.reserve_scratch(matmul.scratch_bytes(self._isa, row_bytes, most_entries))
        data = self._data(weight)
        matrix = matmul.Matrix(data.ctypes.data, weight.rows, row_bytes, data.strides[0])
        call = Call(
            matmul.matmul(weight.format), matmul.MatmulArguments, matrix, part_bytes * (node.x.width > weight.columns)
        )
        call.label = f"{weight.name.removesuffix('.weight').split('.')[-1]} {weight.format}"
        panels = -(-weight.rows // matmul.panel_rows(self._isa))
        self.program.add_wide(call, [self._buffer(node)], [source, jobs, entries, scales, scratch], jobs, panels)

    def _pages(self, node: nodes.KeyValues) -> pages.Pages:
        state = self._state_of(node)
        number = state.layout.pool_of(node)
        addresses, tables = state.pools[number].host_addresses, self._batch.pages[number]
        return pages.Pages(addresses.ctypes.data, state.layout.offsets[node], tables.ctypes.data, tables.strides[0])

    def _store(self, node: nodes.KeyValues) -> None:
        self._buffers[node] = Buffer(0)
        kernel = pages.store_keys_and_values(node.head_size, self._cache_type)
        tables = (self._pages(node), self._positions, self._batch.span_of_row.ctypes.data)
        self._map(node, Call(kernel, pages.StoreArguments, *tables, node.heads))

    def _attention_plan(self, tokens: TokenSet, heads: int, group: int, window: int) -> tuple[Buffer, Buffer, int]:
        partials = min(_MOST_PARTIALS, 4 * -(-min(window, self._capacity.context) // attention_plan.BLOCK_TOKENS))
        items, merges = Buffer(4 + (tokens.most + partials) * attention_plan.ITEM_BYTES), Buffer(8 * tokens.most)
        tables = (self._batch.spans.ctypes.data, self._order, tokens is self.outputs)
        split_spans = max(1, 12 * (self.program.threads - 1) // heads)
        limits = (window, max(1, attention.ITEM_QUERIES // group), partials, split_spans)
        call = Call(attention_plan.plan_attention(), attention_plan.PlanArguments, *tables, *limits)
        self.program.add_wide(call, [items, merges], [self._spans], self._one)
        return items, merges, partials

    def _attention(self, node: nodes.Attention) -> None:
        cache, tokens, target = node.cache, self._tokens(node), self._buffer(node)
        heads, window = node.width // cache.head_size, min(cache.window or _NO_WINDOW, _NO_WINDOW)
        group, shape = heads // cache.heads, (cache.head_size, self._cache_type)
        items, merges, most_partials = self._once(self._attention_plan, tokens, cache.heads, group, window)
        partials = Buffer(most_partials * heads * result_bytes(cache.head_size))
        scratch = self.program.reserve_scratch(attention.scratch_bytes(cache.head_size, group))
        constants = (self._pages(cache), self._order, cache.heads, group, window, node.scale * LOG2_E)
        call = Call(attention.attention(*shape), attention.AttentionArguments, *constants)
        self.program.add_wide(call, [target, partials], [*self._inputs(node), items, scratch], items, cache.heads)
        call = Call(attention.merge_partials(*shape), attention.MergeArguments, heads)
        self.program.add_by_row(call, [target], [partials, merges], tokens.count)

    def _slots(self, node: Node) -> recurrent.Slots:
        state = self._state_of(node)
        addresses = state.slots.host_addresses.ctypes.data
        return recurrent.Slots(addresses, state.layout.offsets[node], self._batch.spans.ctypes.data, self._order)

    def _convolution(self, node: nodes.Convolution) -> None:
        call = Call(
            recurrent.convolution(len(node.taps)), recurrent.ConvolutionArguments, self._slots(node), node.width
        )
        reads = [self._buffer(node.x), Buffer.holding(node.taps)]
        self.program.add_wide(call, [self._buffer(node)], reads, self._spans, -(-node.width // recurrent.UNIT_CHANNELS))

    def _delta_net(self, node: nodes.DeltaNet) -> None:
        heads, key_heads = node.width // node.head_size, node.keys.width // node.head_size
        call = Call(recurrent.delta_net(node.head_size), recurrent.DeltaArguments, self._slots(node), heads, key_heads)
        scratch = self.program.reserve_scratch(recurrent.delta_scratch_bytes(node.head_size))
        self.program.add_wide(call, [self._buffer(node)], [*self._inputs(node), scratch], self._spans, heads)
