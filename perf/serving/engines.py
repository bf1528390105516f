"""How each engine is launched, and how it tells its version."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from perf.errors import BenchmarkError
from perf.load import program_name
from perf.model import Model

PILLION = (sys.executable, "-m", "pillion.api")
# Greedy text after a made-up prompt repeats itself, so speculation would flatter decode. A variant can turn it on.
PILLION_FLAGS = (
    "serve {model} --host {host} --port {port} --threads {threads} --parallel {slots} --context {context} "
    "--state-dir {state} --no-speculation"
)
# Both peers divide --ctx-size among the slots. Flash attention is on by default in both.
LLAMA_FLAGS = (
    "--model {model} --host {host} --port {port} --threads {threads} --threads-batch {threads} "
    "--parallel {slots} --ctx-size {total_context} --jinja"
)
SETTING = re.compile(r"(PILLION|LLAMA_ARG|GGML|OMP)_(?!.*(KEY|TOKEN$))\w+")  # never a secret
VERSION_SECONDS = 60


@dataclass(frozen=True)
class EngineSpec:
    name: str
    program: tuple[str, ...]
    flags: tuple[str, ...]  # with placeholders, such as {port}
    model: Model

    def with_flags(self, flags: str) -> EngineSpec:
        return replace(self, flags=(*self.flags, *split_command(flags)))

    def variant(self, flags: str) -> EngineSpec:
        return replace(self.with_flags(flags), name=f"{self.name} {flags}")

    def arguments(self, values: Mapping[str, object]) -> list[str]:
        """Other braces stay as they are, since a flag may hold JSON."""
        return [re.sub(r"\{(\w+)\}", lambda name: str(values.get(name[1], name[0])), flag) for flag in self.flags]

    def shown(self, values: Mapping[str, object]) -> list[str]:
        """The command for the record, after the options that engines take from the environment."""
        settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if SETTING.fullmatch(name)]
        return [*settings, program_name(self.program), *self.arguments(values)]

    def version(self) -> str:
        try:
            command = [*self.program, "--version"]
            result = subprocess.run(command, capture_output=True, timeout=VERSION_SECONDS, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BenchmarkError(f"cannot run {self.name}: {error}") from None
        lines = (result.stdout + result.stderr).decode(errors="replace").strip().splitlines()
        if result.returncode or not lines:
            return "unknown version"
        # A GPU build lists its devices first.
        line = next((line for line in lines if line.startswith("version")), lines[0])
        return line.removeprefix("version: ").removeprefix("pillion ")


def pillion(model: Model) -> EngineSpec:
    return EngineSpec("pillion", PILLION, tuple(PILLION_FLAGS.split()), model)


def llama_cpp(path: Path, model: Model) -> EngineSpec:
    return EngineSpec("llama.cpp", (str(path.absolute()),), tuple(LLAMA_FLAGS.split()), model)


def ik_llama_cpp(path: Path, model: Model) -> list[EngineSpec]:
    """With and without repacking, since which is faster depends on the processor, the format and the batch."""
    # Without this flag it leaves a log in the current folder.
    plain = replace(llama_cpp(path, model), name="ik_llama.cpp").with_flags("--log-disable")
    return [plain, plain.variant("-rtr")]


def other_server(name: str, command: str, model: Model) -> EngineSpec:
    if "{port}" not in command:
        raise BenchmarkError(f"the command of {name} must say where to listen with {{port}}")
    program, *flags = split_command(command)
    return EngineSpec(name, (program,), tuple(flags), model)


def split_command(text: str) -> list[str]:
    """Splits at spaces outside quotes. A backslash is an ordinary character, as Windows paths need."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise BenchmarkError(f"cannot read the command {text}: {error}") from None
