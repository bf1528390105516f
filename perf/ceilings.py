"""Measures the machine's limits with kernels that do nothing else: reading memory, and multiplying in registers."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from perf.machine import Ceilings
from pillion.engine import portable
from pillion.engine.cpu.kernel_cache import chosen_isa, load_kernels
from pillion.quant.simd.functions import fma, zeros
from pillion.quant.simd.isa import TARGET, Isa
from pillion.quant.simd.kernel import Body, kernel, pack, traced
from pillion.quant.simd.values import F32, I32, Cell, Value, index, load, load_one, loop, prefetch, store

LINE = 64
BEYOND_CACHE_BYTES = 768 << 20
STREAMS = (2, 4, 8)  # processors differ in how many sequential streams read fastest
PREFETCH_BYTES = 2048
STEPS = 8  # of a tile, between two roundings of an AVX2 dot product's 16-bit sums
OPERAND_BYTES = 1 << 13  # fits any first-level cache
STEP_BYTES = 512
TILE_PASSES = 400_000
FOUR_BIT_CODES = 15
SECONDS_EACH = 0.2
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Memory(NamedTuple):
    source: int
    sink: int  # results go here, so that the compiler keeps the work


@kernel
def read_lines(streams: int) -> Body:
    """A unit is one byte."""

    @traced
    def read(memory: Memory, start: Value, stop: Value) -> None:
        length = (stop - start) // streams
        seen = Cell(zeros().view(I32))
        for address in loop(start + memory.source, start + length + memory.source, LINE):
            for stream in range(streams):
                prefetch(address + length * stream + PREFETCH_BYTES, 2)
                seen.value ^= load(address + length * stream, I32)
        store(index(memory.sink), seen.value)

    def body(memory: Memory, start: int, stop: int, thread: int) -> None:
        read(memory, start, stop)

    return body


def tile_shape(isa: Isa, integers: bool) -> tuple[int, int]:
    """Vectors by scalars: as many independent sums as the registers hold."""
    return isa.registers // 8, isa.tile_tokens if integers else 6


def products_per_unit(isa: Isa, integers: bool) -> int:
    vectors, scalars = tile_shape(isa, integers)
    return STEPS * vectors * scalars * isa.lanes * (4 if integers else 1)


@kernel
def multiply_tiles(integers: bool) -> Body:
    """A unit is `STEPS` steps of a register tile."""
    isa = TARGET.get()
    vectors, scalars = tile_shape(isa, integers)
    element = I32 if integers else F32

    @traced
    def multiply(memory: Memory, start: Value, stop: Value) -> None:
        sums = [Cell(zeros(isa.lanes).view(element)) for _ in range(vectors * scalars)]
        for unit in loop(start, stop):
            operands = unit * (STEPS * STEP_BYTES) % OPERAND_BYTES + memory.source
            products = [isa.dot_product(each.value, FOUR_BIT_CODES) for each in sums]
            for step in range(STEPS):
                address = operands + step * STEP_BYTES
                rows = [load(address + LINE * vector, element, isa.lanes) for vector in range(vectors)]
                for scalar in range(scalars):
                    column = load_one(address + LINE * vectors + 4 * scalar, element).spread(isa.lanes)
                    for place, row in enumerate(rows, scalar * vectors):
                        if integers:
                            products[place].add(row, column)
                        else:
                            sums[place].value = fma(row, column, sums[place].value)
            if integers:
                for each, product in zip(sums, products, strict=True):
                    each.value = product.total()
        for place, each in enumerate(sums):
            store(index(memory.sink) + LINE * place, each.value)

    def body(memory: Memory, start: int, stop: int, thread: int) -> None:
        multiply(memory, start, stop)

    return body


class ReadCeiling:
    """It keeps its memory, so that a reading can be taken right beside the work that it is compared with."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._entries = load_kernels(map(read_lines, STREAMS), chosen_isa())
        self._data = portable.allocate(min(BEYOND_CACHE_BYTES, portable.available_memory() // 4))
        self._sink = portable.allocate(OPERAND_BYTES)
        self._data.view(np.float32)[:] = 1  # a page that was never written is the system's one page of zeros
        self.memory = Memory(self._data.ctypes.data, self._sink.ctypes.data)

    def bytes_per_second(self, seconds_each: float = 0) -> float:
        share = self._data.size // self._threads // OPERAND_BYTES * OPERAND_BYTES
        entries = self._entries.values()
        return max(_best_rate(entry, self.memory, self._threads, share, seconds_each) for entry in entries)


def measure_ceilings(threads: int) -> Ceilings:
    isa, reading = chosen_isa(), ReadCeiling(threads)
    entries = load_kernels([multiply_tiles(True), multiply_tiles(False)], isa)

    def products(integers: bool) -> float:
        units = _best_rate(entries[multiply_tiles(integers)], reading.memory, threads, TILE_PASSES, SECONDS_EACH)
        return units * products_per_unit(isa, integers)

    arithmetic = products(True), products(False)
    return Ceilings(isa.name, reading.bytes_per_second(SECONDS_EACH), *arithmetic)


def _best_rate(entry: int, memory: Memory, threads: int, share: int, seconds: float) -> float:
    """Units per second with `share` of them for each thread. A ceiling is the best pass, not the typical one."""
    run = ENTRY(entry)
    arguments = pack(memory)
    passes: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while sum(passes) < seconds or len(passes) < 3:
            started = time.perf_counter()
            list(pool.map(lambda thread: run(arguments, thread * share, (thread + 1) * share, thread), range(threads)))
            passes.append(time.perf_counter() - started)
    return threads * share / min(passes)
