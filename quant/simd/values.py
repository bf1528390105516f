"""Scalars and vectors that emit LLVM instructions when Python operates on them.

Code written with these runs once, while a kernel is compiled: Python loops and lists unroll into registers, and
`loop` and `when` become the kernel's own control flow. Addresses and counters are 64-bit integers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
LANES = 16
"""The width of a vector outside the matrix kernels. LLVM splits it where registers are narrower."""
VECTOR_BYTES = 4 * LANES

BUILDER: ContextVar[Any] = ContextVar("builder")


def _cgutils() -> Any:
    from numba.core import cgutils  # a run that compiles nothing does without Numba

    return cgutils


def _bits(element: Any) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else 16 if element == F16 else 32


def _shaped(element: Any, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _binary(integer: str, real: str | None = None, swap: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = _alike(self, other)[:: -1 if swap else 1]
        return Value(getattr(BUILDER.get(), real if real and self.element == F32 else integer)(left.llvm, right.llvm))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = _alike(self, other)
        builder = BUILDER.get()
        compare = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(compare(symbol, left.llvm, right.llvm))

    return apply


class Value:
    """Python numbers and scalars spread over the lanes of the vector they meet. `>>` shifts zeros in."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        self.lanes: int | None = getattr(llvm.type, "count", None)
        self.element = llvm.type.element if self.lanes else llvm.type

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", swap=True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth while compiling; use `when` or `select`")

    def __getitem__(self, lane: int | Value) -> Value:
        return Value(BUILDER.get().extract_element(self.llvm, index(lane).llvm))

    def view(self, element: Any) -> Value:
        """The same bits as another element type."""
        lanes = self.lanes and self.lanes * _bits(self.element) // _bits(element)
        return Value(BUILDER.get().bitcast(self.llvm, _shaped(element, lanes)))

    def to(self, element: Any, signed: bool = True) -> Value:
        """Converts each lane. Floats become integers by truncation."""
        if element == self.element:
            return self
        wider = _bits(element) > _bits(self.element)
        match isinstance(self.element, ir.IntType), isinstance(element, ir.IntType):
            case True, True:
                instruction = ("sext" if signed else "zext") if wider else "trunc"
            case True, False:
                instruction = "sitofp"
            case False, True:
                instruction = "fptosi"
            case _:
                instruction = "fpext" if wider else "fptrunc"
        return Value(getattr(BUILDER.get(), instruction)(self.llvm, _shaped(element, self.lanes)))

    def spread(self, lanes: int = LANES) -> Value:
        """A scalar in every lane."""
        empty = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        return Value(BUILDER.get().insert_element(empty, self.llvm, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        mask = constant(list(lanes), I32)
        return Value(BUILDER.get().shuffle_vector(self.llvm, (self if other is None else other).llvm, mask.llvm))

    def replace(self, lane: int, scalar: Value) -> Value:
        return Value(BUILDER.get().insert_element(self.llvm, scalar.llvm, I32(lane)))


Integer = Value | int


def constant(value: float | Sequence[float], element: Any, lanes: int | None = None) -> Value:
    if isinstance(value, Sequence):
        return Value(ir.Constant(ir.VectorType(element, len(value)), list(value)))
    return constant([value] * lanes, element) if lanes else Value(ir.Constant(element, value))


def index(value: Integer) -> Value:
    return value if isinstance(value, Value) else constant(value, I64)


def _alike(first: Any, second: Any) -> tuple[Value, Value]:
    if not isinstance(first, Value):
        return _alike(second, first)[::-1]
    if not isinstance(second, Value):
        return first, constant(second, first.element, first.lanes)
    if first.lanes and not second.lanes:
        return first, second.spread(first.lanes)
    return (first.spread(second.lanes), second) if second.lanes and not first.lanes else (first, second)


def join(vectors: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return low.pick(range(2 * (low.lanes or 1)), high)


def select(condition: Value, chosen: Any, otherwise: Any) -> Value:
    if not isinstance(otherwise, Value) and not isinstance(chosen, Value):
        chosen = index(chosen)
    chosen, otherwise = _alike(chosen, otherwise)
    return Value(BUILDER.get().select(condition.llvm, chosen.llvm, otherwise.llvm))


def maximum(first: Value, second: Any) -> Value:
    """`second` where either is not a number."""
    return select(first > second, first, second)


def minimum(first: Value, second: Any) -> Value:
    return select(first < second, first, second)


def call(name: str, result: Any, *arguments: Value) -> Value:
    """An LLVM intrinsic."""
    builder, operands = BUILDER.get(), [each.llvm for each in arguments]
    signature = ir.FunctionType(result, [each.type for each in operands])
    return Value(builder.call(_cgutils().get_or_insert_function(builder.module, signature, name), operands))


def overloaded(name: str, *arguments: Value) -> Value:
    """An LLVM intrinsic that exists for every type, and whose result has its operands' type."""
    first = arguments[0]
    suffix = (f"v{first.lanes}" if first.lanes else "") + first.element.intrinsic_name
    return call(f"llvm.{name}.{suffix}", first.llvm.type, *arguments)


def pointer(address: Value, pointee: Any = I8) -> Any:
    return BUILDER.get().inttoptr(address.llvm, pointee.as_pointer())


def load(address: Value, element: Any = F32, lanes: int | None = LANES) -> Value:
    return Value(BUILDER.get().load(pointer(address, _shaped(element, lanes)), align=1))


def load_one(address: Value, element: Any = F32) -> Value:
    return load(address, element, None)


def store(address: Value, value: Value) -> None:
    BUILDER.get().store(value.llvm, pointer(address, value.llvm.type), align=1)


def prefetch(address: Value, level: int = 1) -> None:
    """Asks for a line in that level of the cache. Any address is harmless."""
    hints = (constant(each, I32) for each in (0, 4 - level, 1))
    call("llvm.prefetch.p0", ir.VoidType(), Value(pointer(address)), *hints)


def fence() -> None:
    """Keeps LLVM from moving memory accesses across this point. It costs no instruction."""
    BUILDER.get().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


class Cell:
    """A variable that keeps its value across `loop` and `when`. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = _cgutils().alloca_once(BUILDER.get(), initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        BUILDER.get().store(value.llvm, self._slot)


def loop(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
    """`range` at run time, never unrolled. The body of the `for` is traced once."""
    builder = BUILDER.get()
    bounds = [index(each).llvm for each in (start, stop, step)]
    with _cgutils().for_range_slice(builder, *bounds, I64) as (counter, _):
        yield Value(counter)
        latch = builder.block
    module = builder.module
    hints = module.add_metadata([f"loop {len(module.metadata)}"])
    # LLVM takes loop hints only from a node that names itself first.
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.terminator.set_metadata("llvm.loop", hints)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.llvm):
        yield


def cases(count: Value, largest: int) -> Iterator[int]:
    """Traces the body of the `for` once for each count from 1 to `largest`; the matching one runs."""
    for each in range(1, largest + 1):
        with when(count.equals(each)):
            yield each
