"""Choosing experts, sorting tokens by expert, and adding the experts' results."""

from typing import NamedTuple

from pillion.quant.rows import Rows, each_row, row_address, row_at
from pillion.quant.simd.functions import exp, fma, zeros
from pillion.quant.simd.kernel import Body, float_at, int32_at, kernel, native, set_float, set_int32, traced
from pillion.quant.simd.values import VECTOR_BYTES, Value, load, load_one, loop, store


class RouteArguments(NamedTuple):
    target: Rows
    logits: Rows
    experts: int
    used: int


@kernel
def route() -> Body:
    exponential = traced(lambda x: exp(x.spread(4))[0], float)

    def body(args: RouteArguments, start: int, stop: int, thread: int) -> None:
        for row in range(start, stop):
            logits, picked = row_at(args.logits, row, thread), row_at(args.target, row, thread)
            weights = picked + 4 * args.used
            # An insertion sort that takes the first experts unseen, so the picks are valid whatever the logits are.
            for expert in range(args.experts):
                logit, place = float_at(logits, expert), min(expert, args.used - 1)
                if expert < args.used or logit > float_at(weights, place):
                    while place and logit > float_at(weights, place - 1):
                        set_int32(picked, place, int32_at(picked, place - 1))
                        set_float(weights, place, float_at(weights, place - 1))
                        place -= 1
                    set_int32(picked, place, expert)
                    set_float(weights, place, logit)
            best, total = float_at(weights, 0), 0.0
            for place in range(args.used):
                set_float(weights, place, exponential(float_at(weights, place) - best))
                total += float_at(weights, place)
            for place in range(args.used):
                set_float(weights, place, float_at(weights, place) / total)

    return body


class SortArguments(NamedTuple):
    """Fills `jobs` with their number and then the jobs, and `entries`, both as the matrix kernels read them."""

    jobs: Rows
    entries: Rows
    routes: Rows
    row_count: Rows
    scratch: Rows
    experts: int
    used: int


@kernel
def sort_by_expert() -> Body:
    @native
    def picked(args: SortArguments, row: int, part: int) -> int:
        """Held in range, since another device may have made the routes."""
        return int(min(max(int32_at(row_at(args.routes, row, 0), part), 0), args.experts - 1))

    def body(args: SortArguments, start: int, stop: int, thread: int) -> None:
        rows, cursors = int32_at(args.row_count.base, 0), row_at(args.scratch, 0, thread)
        for expert in range(args.experts):
            set_int32(cursors, expert, 0)
        for row in range(rows):
            for part in range(args.used):
                expert = picked(args, row, part)
                set_int32(cursors, expert, int32_at(cursors, expert) + 1)
        jobs = first = 0
        for expert in range(args.experts):
            count = int32_at(cursors, expert)
            if count > 0:
                set_int32(args.jobs.base, 3 * jobs + 1, expert)
                set_int32(args.jobs.base, 3 * jobs + 2, first)
                set_int32(args.jobs.base, 3 * jobs + 3, count)
                set_int32(cursors, expert, first)
                jobs, first = jobs + 1, first + count
        set_int32(args.jobs.base, 0, jobs)
        for row in range(rows):
            for part in range(args.used):
                expert = picked(args, row, part)
                entry = int32_at(cursors, expert)
                set_int32(args.entries.base, 2 * entry, row)
                set_int32(args.entries.base, 2 * entry + 1, part)
                set_int32(cursors, expert, entry + 1)

    return body


class MixArguments(NamedTuple):
    target: Rows
    source: Rows
    routes: Rows
    width: int


@kernel
def mix(used: int) -> Body:
    def apply(args: MixArguments, row: Value, thread: Value) -> None:
        target, source, routes = (row_address(rows, row, thread) for rows in args[:3])
        weights = [load_one(routes + 4 * (used + part)) for part in range(used)]
        for offset in loop(0, 4 * args.width, VECTOR_BYTES):
            total = zeros()
            for part, weight in enumerate(weights):
                total = fma(load(source + offset + 4 * part * args.width), weight, total)
            store(target + offset, total)

    return each_row(apply)
