"""Turns a Numba function and the vector code it calls into an object file, and object files into entry points.

Numba's own disk cache misses closures and edits to callees in other files, and reading it starts the whole compiler.
A kernel here refers to nothing outside itself, so its object file is all that a later run needs. Numba itself
is slow to import, so only compiling does that.
"""

import struct
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast, get_type_hints

from llvmlite import binding

from pillion.quant.simd.isa import TARGET, Isa, host_features, supported
from pillion.quant.simd.values import I32, I64, Value, load_one, store

Body = Callable[[Any, int, int, int], int | None]
"""A kernel's Numba function of (arguments, first unit, end unit, thread). The arguments are a named tuple."""

_C_LIBRARY = ("llvm.", "memset", "memcpy", "memmove")
_linking = threading.Lock()


@dataclass(frozen=True, eq=False)
class Traced:
    function: Callable[..., Value | None]
    returns: type | None


def traced(function: Callable[..., Value | None], returns: type | None = None) -> Any:
    """Lets Numba code call vector code, which is inlined. Numbers and named tuples of them arrive as `Value`s."""
    return Traced(function, returns)


def native[Function: Callable[..., Any]](function: Function) -> Function:
    """A scalar helper of a kernel. Make it inside the kernel's factory, so that each instruction set gets its own."""
    import numba

    return cast(Function, numba.njit(inline="always")(function))


int32_at = traced(lambda table, i: load_one(table + 4 * i, I32), int)
int64_at = traced(lambda table, i: load_one(table + 8 * i, I64), int)
float_at = traced(lambda table, i: load_one(table + 4 * i), float)
set_int32 = traced(lambda table, i, value: store(table + 4 * i, value.to(I32)))
set_int64 = traced(lambda table, i, value: store(table + 8 * i, value))
set_float = traced(lambda table, i, value: store(table + 4 * i, value))


def pack(arguments: tuple[Any, ...]) -> bytes:
    """A named tuple of integers, floats and such tuples, in eight bytes a number, as `reader` takes it."""
    fields = zip(arguments, field_types(type(arguments)), strict=True)
    return b"".join(
        struct.pack("=q" if kind is int else "=f4x", value) if kind in (int, float) else pack(value)
        for value, kind in fields
    )


@cache
def field_types(record: type) -> list[type]:
    return list(get_type_hints(record).values())


def reader(record: type) -> Any:
    """A Numba function from an address to the `record` packed there."""
    from pillion.quant.simd.compiling import record_reader

    return record_reader(record)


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
        from pillion.quant.simd.compiling import entry_point

        token = TARGET.set(isa)
        try:
            function = entry_point(self.factory(*self.parameters))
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


def kernel[**Parameters](factory: Callable[Parameters, Callable[..., Any]]) -> Callable[Parameters, Kernel]:
    """Calling the decorated factory names a kernel; the factory itself runs only if that must be compiled."""
    return cast(Callable[Parameters, Kernel], lambda *parameters: Kernel(factory, parameters))


@cache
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
