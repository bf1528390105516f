"""The native side of the thread team: it walks a table of waves, each a set of calls that may run at once.

Units of work are numbered by tickets that only ever grow. A thread claims a run of them, and whoever finishes a
wave's last unit opens the next wave. Nobody waits for a thread that holds no work, so one that is asleep or has
lost its core delays nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from pillion.quant.simd.isa import TARGET
from pillion.quant.simd.kernel import int32_at, int64_at, kernel, native, reader, set_int64, traced
from pillion.quant.simd.values import BUILDER, I64, Value, pointer

TEAM_FIELDS = CLAIMED, OFFERED, FINISHED, WAVE, WAVE_START, RUNNING, THREADS, YIELD = range(8)
CALL_FIELDS = ENTRY, ARGUMENTS, COUNT, UNITS_EACH, UNITS = range(5)
"""A call has `UNITS_EACH` units for each one in the int32 at `COUNT`; `UNITS` is worked out as its wave opens."""
WAVE_FIELDS = FIRST_CALL, STOP_CALL, BY_ROW = range(3)
"""A wave by row takes each row through all its calls in turn. An empty wave ends a segment."""
CALL_BYTES, WAVE_BYTES = 8 * len(CALL_FIELDS), 8 * len(WAVE_FIELDS)

_SPINS_PER_YIELD = 128
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two, which outlasts the gap between decoding steps


class Walk(NamedTuple):
    team: int
    thread: int
    first_wave: int  # 0 for a thread that only helps


def _field(team: Value, field: Value) -> Any:
    return pointer(team + 8 * field, I64)


def _publish(team: Value, field: Value, value: Value) -> None:
    BUILDER.get().store_atomic(value.llvm, _field(team, field), "release", 8)


def _claim(team: Value, field: Value, expected: Value, value: Value) -> Value:
    outcome = BUILDER.get().cmpxchg(_field(team, field), expected.llvm, value.llvm, "acq_rel", "acquire")
    return Value(BUILDER.get().zext(BUILDER.get().extract_value(outcome, 1), I64))


def _invoke(entry: Value, *arguments: Value) -> None:
    function = pointer(entry, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)))
    BUILDER.get().call(function, [each.llvm for each in arguments])


@kernel
def walker() -> Callable[[int], int]:
    observe = traced(lambda team, field: Value(BUILDER.get().load_atomic(_field(team, field), "acquire", 8)), int)
    add = traced(
        lambda team, field, n: Value(BUILDER.get().atomic_rmw("add", _field(team, field), n.llvm, "acq_rel")), int
    )
    publish, claim, invoke, pause = traced(_publish), traced(_claim, int), traced(_invoke), traced(TARGET.get().pause)
    read = reader(Walk)

    @native
    def run(wave: int, start: int, stop: int, thread: int) -> None:
        calls = range(int64_at(wave, FIRST_CALL), int64_at(wave, STOP_CALL), CALL_BYTES)
        if int64_at(wave, BY_ROW):
            for row in range(start, stop):
                for call in calls:
                    if row < int64_at(call, UNITS):
                        invoke(int64_at(call, ENTRY), int64_at(call, ARGUMENTS), row, row + 1, thread)
            return
        for call in calls:
            units = int64_at(call, UNITS)
            if max(start, 0) < min(stop, units):
                invoke(int64_at(call, ENTRY), int64_at(call, ARGUMENTS), max(start, 0), min(stop, units), thread)
            start, stop = start - units, stop - units

    @native
    def open_wave(team: int, wave: int, thread: int) -> None:
        while int64_at(wave, FIRST_CALL):
            total = 0
            for call in range(int64_at(wave, FIRST_CALL), int64_at(wave, STOP_CALL), CALL_BYTES):
                units = int32_at(int64_at(call, COUNT), 0) * int64_at(call, UNITS_EACH)
                if units != int64_at(call, UNITS):  # an unchanged table stays in every core's cache
                    set_int64(call, UNITS, units)
                total = max(total, units) if int64_at(wave, BY_ROW) else total + units
            if total > 1:
                offered = observe(team, OFFERED)
                set_int64(team, WAVE, wave)
                set_int64(team, WAVE_START, offered)
                publish(team, OFFERED, offered + total)
                return
            run(wave, 0, total, thread)
            wave += WAVE_BYTES
        publish(team, RUNNING, 0)

    def body(address: int) -> int:
        team, thread, first_wave = read(address)
        threads, spins = int64_at(team, THREADS), 0
        if first_wave:
            publish(team, RUNNING, 1)
            open_wave(team, first_wave, thread)
        while observe(team, RUNNING) if first_wave else spins < _SPINS_BEFORE_SLEEP:
            ticket, offered = observe(team, CLAIMED), observe(team, OFFERED)
            if ticket >= offered:
                spins += 1
                pause()
                if spins % _SPINS_PER_YIELD == 0:
                    invoke(int64_at(team, YIELD))
                continue
            # Runs shrink as a wave drains: long ones stream memory, and short ones even out cores of different speed.
            count = max(1, (offered - ticket) // (2 * threads - 1))
            if claim(team, CLAIMED, ticket, ticket + count):
                wave, start, spins = int64_at(team, WAVE), ticket - int64_at(team, WAVE_START), 0
                run(wave, start, start + count, thread)
                if add(team, FINISHED, count) + count == offered:
                    open_wave(team, wave + WAVE_BYTES, thread)
        return 0

    return body
