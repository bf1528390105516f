"""A shader's text: constants, arguments, and files of `shaders/` with generated code between them."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from pillion._ext.commands import PUSH_BYTES

MOST_ARGUMENTS = PUSH_BYTES // 8 - 3


class Header(NamedTuple):
    """The numbers that change from batch to batch; they precede a shader's own 64-bit arguments."""

    rows: int  # that this dispatch works on
    tokens: int
    spans: int
    splits: int  # into which attention divides the positions
    first: int = 0  # added to each workgroup's y, so that a long dispatch can run in slices

    def words(self) -> tuple[int, int, int]:
        return self.rows | self.tokens << 32, self.spans | self.splits << 32, self.first


@cache
def shader_file(name: str) -> str:
    return f'#line 1 "{name}.slang"\n' + (files("pillion.vk") / "shaders" / f"{name}.slang").read_text("utf-8")


@dataclass(frozen=True)
class Shader:
    name: str  # of the file that holds `main`
    constants: tuple[tuple[str, int | float], ...]
    arguments: tuple[str, ...]
    parts: tuple[str, ...]  # code that goes between `common.slang` and that file

    def source(self, subgroup_size: int) -> str:
        assert len(self.arguments) <= MOST_ARGUMENTS, self.arguments
        constants = (("SUBGROUP", subgroup_size), *self.constants)
        return "\n".join(
            [
                *(f"#define {name} {value if isinstance(value, float) else int(value)}" for name, value in constants),
                f"struct Arguments {{ uint {', '.join(Header._fields)};",
                *(f"uint64_t {name};" for name in self.arguments),
                "};",
                shader_file("common"),
                *self.parts,
                shader_file(self.name),
            ]
        )
