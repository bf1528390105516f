"""Writes a format's decoder in Slang, by evaluating its definition on symbols.

The decoder has two halves, so that a kernel can start its loads long before it needs their values:
`Raw fetch(row, group)` loads the bytes of 32 values, and `Group unpack(raw, row, group)` computes on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.quant.definition import GROUP, CodedFormat, FloatFormat, Format

_VECTOR = 16  # bytes in the widest load


class Decoder(NamedTuple):
    source: str
    code_book: NDArray[np.uint32] | None  # what the shader's argument of that name must point to


class _Program:
    """Straight-line code in which each distinct expression is computed once."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], str] = {}
        self.loads: dict[str, str] = {}  # name to type
        self.table: NDArray[np.uint32] | None = None

    def name(self, kind: str, expression: str) -> str:
        return self.names.setdefault((kind, expression), f"v{len(self.names)}")

    def load(self, kind: str, address: str, index: int) -> str:
        name = self.name(kind, f"load_{kind}({address}, {index})")
        self.loads[name] = kind
        return name

    def statements(self, *, fetched: bool) -> str:
        return "\n".join(
            f"    {kind} {name} = {f'raw.{name}' if fetched and name in self.loads else expression};"
            for (kind, expression), name in self.names.items()
        )


@dataclass(frozen=True, eq=False)
class _Word:
    """The variable `name`, known to be a multiple of `multiple`, plus `constant`.

    Keeping the constant apart lets neighbouring reads share their loads.
    """

    program: _Program
    name: str
    multiple: int = 1
    constant: int = 0

    def __str__(self) -> str:
        return f"({self.name} + {_text(self.constant)})" if self.constant else self.name

    def _new(self, expression: str, multiple: int = 1, constant: int = 0) -> _Word:
        return _Word(self.program, self.program.name("uint", expression), multiple, constant)

    def _apply(self, operator: str, other: _Word | int) -> _Word:
        return self._new(f"{self} {operator} {_text(other)}")

    def __add__(self, other: _Word | int) -> _Word:
        if isinstance(other, int):
            return _Word(self.program, self.name, self.multiple, self.constant + other)
        multiple = gcd(self.multiple, other.multiple)
        return self._new(f"{self.name} + {other.name}", multiple, self.constant + other.constant)

    def __mul__(self, other: _Word | int) -> _Word:
        if isinstance(other, int):
            return self._new(f"{self.name} * {_text(other)}", self.multiple * other, self.constant * other)
        return self._apply("*", other)

    def __floordiv__(self, other: int) -> _Word:
        if self.multiple % other == 0 and self.constant >= 0:
            return self._new(f"{self.name} / {other}u", self.multiple // other, self.constant // other)
        return self._apply("/", other)

    def __mod__(self, other: int) -> _Word | int:
        return self.constant % other if self.multiple % other == 0 else self._apply("%", other)

    def __sub__(self, other: _Word | int) -> _Word:
        return self._apply("-", other)

    def __and__(self, other: _Word | int) -> _Word:
        return self._apply("&", other)

    def __or__(self, other: _Word | int) -> _Word:
        return self._apply("|", other)

    def __xor__(self, other: _Word | int) -> _Word:
        return self._apply("^", other)

    def __lshift__(self, other: _Word | int) -> _Word:
        return self._apply("<<", other)

    def __rshift__(self, other: _Word | int) -> _Word:
        return self._apply(">>", other)

    def __rsub__(self, other: int) -> _Word:
        return self._new(f"{_text(other)} - {self}")

    def __rlshift__(self, other: int) -> _Word:
        return self._new(f"{_text(other)} << {self}")

    def __rrshift__(self, other: int) -> _Word:
        return self._new(f"{_text(other)} >> {self}")

    def __lt__(self, other: _Word | int) -> str:
        return f"{self} < {_text(other)}"

    def __eq__(self, other: _Word | int) -> str:  # type: ignore[override]
        return f"{self} == {_text(other)}"

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__


@dataclass(frozen=True)
class _Real:
    expression: str

    def __str__(self) -> str:
        return self.expression

    def __add__(self, other: _Real | float) -> _Real:
        return _Real(f"({self} + {other})")

    def __sub__(self, other: _Real | float) -> _Real:
        return _Real(f"({self} - {other})")

    def __rsub__(self, other: float) -> _Real:
        return _Real(f"({other} - {self})")

    def __mul__(self, other: _Real | float) -> _Real:
        return _Real(f"({self} * {other})")

    __radd__, __rmul__ = __add__, __mul__


def _text(word: _Word | int) -> str:
    return f"{word & 0xFFFFFFFF}u" if isinstance(word, int) else str(word)


class _SymbolicBlock:
    """A block `start` bytes into a row. Memory is read in aligned words or vectors, and shifted into place."""

    def __init__(self, start: _Word, row_alignment: int, wide: bool) -> None:
        self._program, self._start, self._row_alignment = start.program, start, row_alignment
        self._wide = wide

    def word(self, offset: _Word | int) -> _Word:
        return self._read(offset, 4)

    def short(self, offset: _Word | int) -> _Word:
        return self._read(offset, 2) & 0xFFFF

    def byte(self, offset: _Word | int) -> _Word:
        return self._read(offset, 1) & 0xFF

    def select(self, condition: str | bool, chosen: _Word | int, otherwise: _Word | int) -> _Word | int:
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        return self._word(f"select({condition}, {_text(chosen)}, {_text(otherwise)})")

    def real(self, word: _Word) -> _Real:
        return _Real(f"float(int({word}))")

    def from_half(self, word: _Word) -> _Real:
        return _Real(f"unpack_halves({word}).x")

    def from_bits(self, word: _Word) -> _Real:
        return _Real(f"asfloat({word})")

    def translate(self, table: tuple[int, ...], word: _Word) -> _Word:
        entries = np.array(table, np.uint8).view("<u4")
        return self._word(f"translate(uint4({', '.join(_text(int(each)) for each in entries)}), {word})")

    def look_up(self, table: NDArray[np.uint32], indices: Callable[[_Word | int], _Word], number: _Word | int) -> _Word:
        assert self._program.table is None or self._program.table is table
        self._program.table = table
        return self._word(f"load_uint(args.code_book, {indices(number)})")

    def _word(self, expression: str) -> _Word:
        return _Word(self._program, self._program.name("uint", expression))

    def _read(self, offset: _Word | int, size: int) -> _Word:
        """A word whose low `size` bytes are those at `offset`."""
        place = self._start + offset
        alignment = gcd(place.multiple, self._row_alignment, _VECTOR)
        address = self._program.name("uint64_t", f"row + {place.name}")
        index, within = divmod(place.constant, 4)
        in_one_word = within + size <= alignment
        stands_alone = size < 4 and in_one_word and place.constant >= _VECTOR  # such as a scale after the codes

        def in_vectors(index: int, step: int) -> _Word:
            """Counts from the vector that holds the address, plus the address's words below `2 * step`."""
            if not step:
                start = address if alignment == _VECTOR else f"{address} & ~15ull"
                return self._word(f"{self._program.load('uint4', start, index // 4)}[{index % 4}]")
            near, far = in_vectors(index, step // 2), in_vectors(index + step, step // 2)
            return self._word(f"select((uint({address}) & {4 * step}u) != 0, {far}, {near})")

        def whole_word(index: int) -> _Word:
            if self._wide and not stands_alone:
                return in_vectors(index, 2)
            return self._word(self._program.load("uint", address if alignment >= 4 else f"{address} & ~3ull", index))

        def from_address(index: int) -> _Word:
            if alignment == _VECTOR:
                return in_vectors(index, 0)
            if alignment >= 4:
                return whole_word(index)
            following = 0 if in_one_word else whole_word(index + 1)
            return self._word(f"join_words({whole_word(index)}, {following}, uint({address}) & 3u)")

        if within + size > 4:
            return self._word(f"join_words({from_address(index)}, {from_address(index + 1)}, {within}u)")
        return from_address(index) >> 8 * within if within else from_address(index)


@cache
def decoder(definition: Format, row_bytes: int, wide: bool) -> Decoder:
    """For rows of `row_bytes` in a matrix that starts on a 16-byte boundary.

    With `wide`, even unaligned blocks are loaded in vectors. That pays where neighbouring threads read different rows.
    """
    program = _Program()
    group = _Word(program, "group")
    groups = max(1, definition.block_values // GROUP)
    block_bytes = definition.block_bytes * max(1, GROUP // definition.block_values)
    block = _SymbolicBlock(group // groups * block_bytes, row_bytes, wide)
    if isinstance(definition, FloatFormat):
        constants = {"CODED": 0}
        fields = {f"values[{i // 4}][{i % 4}]": definition.value(block, i) for i in range(GROUP)}
    else:
        assert isinstance(definition, CodedFormat)
        inner, runs = group % groups, GROUP // definition.run_values
        constants = {"CODED": 1, "RUNS": runs, "ZERO_POINT": definition.zero_point}
        constants |= {"LARGEST_CODE": definition.largest_code, "HAS_MINIMUM": int(bool(definition.minimum))}
        fields = {f"codes[{i}]": definition.codes(block, inner, i) for i in range(GROUP // 4)}
        for run in range(runs):
            fields[f"scales[{run}]"] = definition.scale(block, inner * runs + run)
            fields[f"minimums[{run}]"] = definition.minimum(block, inner * runs + run) if definition.minimum else 0.0
    return Decoder(_source(program, constants, fields), program.table)


def _source(program: _Program, constants: dict[str, int], fields: dict[str, object]) -> str:
    """Both halves hold the whole program; the compiler drops what each does not use."""
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in constants.items()),
            f"struct Raw {{ {' '.join(f'{kind} {name};' for name, kind in program.loads.items())} }};",
            "struct Group { uint codes[8]; float scales[RUNS], minimums[RUNS]; };"
            if constants["CODED"]
            else "struct Group { float4 values[8]; };",
            "Raw fetch(uint64_t row, uint group) {",
            program.statements(fetched=False),
            f"    return {{ {', '.join(program.loads)} }};",
            "}",
            "Group unpack(Raw raw, uint64_t row, uint group) {",
            program.statements(fetched=True),
            "    Group result;",
            *(f"    result.{field} = {value};" for field, value in fields.items()),
            "    return result;",
            "}",
        ]
    )
