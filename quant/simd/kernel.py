"""Turns a Numba function and the vector code it calls into an object file, and object files into entry points.

Numba's own disk cache misses closures and edits to callees in other files, and reading it starts the whole compiler.
A kernel here refers to nothing outside itself, so its object file is all that a later run needs.
"""

import struct
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ParamSpec, TypeVar, cast, get_type_hints

import numba
from llvmlite import binding
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic

from pillion.quant.simd.isa import TARGET, Isa, host_features, supported
from pillion.quant.simd.values import BUILDER, F32, I32, I64, Value, load_one, store

Parameters = ParamSpec("Parameters")
Function = TypeVar("Function", bound=Callable[..., Any])
Body = Callable[[Any, int, int, int], int | None]
"""A kernel's Numba function of (arguments, first unit, end unit, thread). The arguments are a named tuple."""

# Inlined and unable to raise, a kernel leaves no call into Python or Numba's runtime behind.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}
_C_LIBRARY = ("llvm.", "memset", "memcpy", "memmove")
_SCALARS = {int: types.int64, float: types.float32}
_linking = threading.Lock()


def traced(function: Callable[..., Value | None], returns: type | None = None) -> Any:
    """Lets Numba code call vector code, which is inlined. Numbers and named tuples of them arrive as `Value`s."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def wrap(kind: Any, llvm: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                items = [wrap(item, builder.extract_value(llvm, i)) for i, item in enumerate(kind)]
                return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else items
            return Value(context.cast(builder, llvm, kind, _SCALARS[float if isinstance(kind, types.Float) else int]))

        token = BUILDER.set(builder)
        try:
            result = function(*wrap(signature.args[0], arguments[0]))
            return context.get_dummy_value() if result is None else result.to(F32 if returns is float else I64).llvm
        finally:
            BUILDER.reset(token)

    def typed(_: Any, *arguments: Any) -> Any:
        return (_SCALARS[returns] if returns else types.void)(types.StarArgTuple.from_types(arguments)), emit

    return intrinsic(typed)


def native(function: Function) -> Function:
    """A scalar helper of a kernel. Make it inside the kernel's factory, so that each instruction set gets its own."""
    return cast(Function, numba.njit(inline="always")(function))


int32_at = traced(lambda table, i: load_one(table + 4 * i, I32), int)
int64_at = traced(lambda table, i: load_one(table + 8 * i, I64), int)
float_at = traced(lambda table, i: load_one(table + 4 * i), float)
set_int32 = traced(lambda table, i, value: store(table + 4 * i, value.to(I32)))
set_int64 = traced(lambda table, i, value: store(table + 8 * i, value))
set_float = traced(lambda table, i, value: store(table + 4 * i, value))


def pack(arguments: tuple[Any, ...]) -> bytes:
    """A named tuple of integers, floats and such tuples, in eight bytes a number, as `reader` takes it."""
    fields = zip(arguments, _field_types(type(arguments)), strict=True)
    return b"".join(
        struct.pack("=q" if kind is int else "=f4x", value) if kind in _SCALARS else pack(value)
        for value, kind in fields
    )


@cache
def _field_types(record: type) -> list[type]:
    return list(get_type_hints(record).values())


def reader(record: type) -> Any:
    """A Numba function from an address to the `record` packed there."""

    def numba_type(kind: type) -> Any:
        return _SCALARS.get(kind) or types.BaseTuple.from_types([numba_type(t) for t in _field_types(kind)], kind)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def read(kind: Any, offsets: Iterator[int]) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [read(item, offsets) for item in kind])
            address = builder.add(arguments[0], I64(next(offsets)))
            return builder.load(builder.inttoptr(address, context.get_value_type(kind).as_pointer()))

        return read(signature.return_type, iter(range(0, 1 << 16, 8)))

    return intrinsic(lambda _, address: (numba_type(record)(types.int64), emit))


@dataclass(frozen=True)
class Kernel:
    """A factory of a `Body`, and the constants that it is specialised for."""

    factory: Callable[..., Callable[..., Any]]
    parameters: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        return f"{self.factory.__name__}({', '.join(map(str, self.parameters))})"

    def compile(self, isa: Isa, symbol: str) -> bytes:
        """An object file that exports the kernel as `symbol`. A body of one integer is exported as it is."""
        token = TARGET.set(isa)
        try:
            function = _entry_point(self.factory(*self.parameters))
        finally:
            TARGET.reset(token)
        module = binding.parse_assembly(function.inspect_llvm())
        for each in (*module.functions, *module.global_variables):
            if each.name == function.native_name:
                each.name = symbol
            elif not each.is_declaration:
                each.linkage = "internal"
        machine = _machine(isa)
        passes = binding.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith(_C_LIBRARY)]:
            raise TypeError(f"{self.name} may raise or allocate: it calls {outside}")
        return bytes(machine.emit_object(module))


def kernel(factory: Callable[Parameters, Callable[..., Any]]) -> Callable[Parameters, Kernel]:
    """Calling the decorated factory names a kernel; the factory itself runs only if that must be compiled."""
    return cast(Callable[Parameters, Kernel], lambda *parameters: Kernel(factory, parameters))


class _UnloadedLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _OptimiseOnly(Compiler):  # type: ignore[misc]
    """Stops Numba short of machine code, which nobody would run, and which aborts on features that it has missed."""

    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _UnloadedLibrary(target.codegen(), "kernel"), *rest)


def _entry_point(body: Callable[..., Any]) -> Any:
    hints = [kind for name, kind in get_type_hints(body).items() if name != "return"]
    if len(hints) == 1:
        return numba.cfunc("int64(int64)", pipeline_class=_OptimiseOnly, **_OPTIONS)(body)
    read, run = reader(hints[0]), native(body)

    def entry(arguments: int, start: int, stop: int, thread: int) -> None:
        run(read(arguments), start, stop, thread)

    return numba.cfunc("void(int64, int64, int64, int64)", pipeline_class=_OptimiseOnly, **_OPTIONS)(entry)


def host_processor() -> str:
    """Everything about this processor that compiled code may depend on."""
    return f"{binding.get_process_triple()} {binding.get_host_cpu_name()} {host_features().flatten()}"


def _machine(isa: Isa) -> Any:
    """The best instruction set is tuned for this processor; another gets only the features that it requires."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    cpu, features = "", ",".join(f"+{name}" for name in isa.requires)
    if isa is next(iter(supported().values())):
        cpu, features = binding.get_host_cpu_name(), host_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, codemodel="jitdefault", jit=True)


@cache
def _linker() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(Isa()))


def link(code: bytes, symbol: str) -> int:
    """The address of the object file's entry point. It stays loaded for the life of the process."""
    with _linking:
        if not _linker().get_function_address(symbol):
            _linker().add_object_file(binding.ObjectFileRef.from_data(code))
            _linker().finalize_object()
        return int(_linker().get_function_address(symbol))
