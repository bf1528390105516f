"""Lowers the operators whose state is a sequence's slot."""

from math import gcd

from pillion.engine import graph as g
from pillion.engine.gpu.attention import most_tiles
from pillion.engine.gpu.builder import Builder
from pillion.engine.gpu.program import ONE, Grid, ceiling

_CONVOLUTION_TOKENS = 16
_THREADS = 128
_DELTA_WORK = 32  # for each entry of the state and token, in multiply-adds of a tile


def lower_convolution(builder: Builder, node: g.Convolution) -> None:
    launch = builder.launch("convolution", builder.rows_of(node), THREADS=_THREADS, TOKENS=_CONVOLUTION_TOKENS)
    launch.define(WIDTH=node.width, TAPS=len(node.taps))
    launch.read(layer=builder.state_offset(node), taps=builder.resources.weights.constant(node.taps))
    builder.feed(launch, whole_rows=False, input=node.x)
    builder.result(launch, node)
    launch.grid = lambda counts: Grid(ceiling(node.width, 4 * _THREADS), most_tiles(counts, _CONVOLUTION_TOKENS))
    builder.program.add(launch)


def lower_delta_net(builder: Builder, node: g.DeltaNet) -> None:
    rows, size = builder.rows_of(node), node.head_size
    lanes = gcd(8, size // 4)
    launch = builder.launch("delta_net", rows, THREADS=_THREADS, HEAD_SIZE=size, LANES=lanes)
    launch.define(
        KEY_HEADS=node.keys.width // size, TOKENS=min(16, 1 << (min(rows.most, 2048 // size).bit_length() - 1))
    )
    launch.read(layer=builder.state_offset(node))
    builder.result(launch, node)
    inputs = {name: value for name, value in vars(node).items() if isinstance(value, g.Node)}
    builder.feed(launch, whole_rows=rows.most == ONE, **inputs)
    across = node.width // size * ceiling(size, 2 * _THREADS // lanes)
    launch.grid = lambda counts: Grid(across, counts.spans, _DELTA_WORK * counts.rows * node.width * size)
    builder.program.add(launch)
