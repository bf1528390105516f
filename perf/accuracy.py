"""The `accuracy` command: KL divergence from transformers in float32, Pillion's beside llama.cpp's."""

import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from perf import options, tables
from perf.accuracy_llama import llama_logits
from perf.errors import BenchmarkError
from perf.model import Model
from pillion.engine.backend import Capacity, Span
from pillion.engine.backend_choice import open_backend
from pillion.engine.graph import Floats, Graph
from pillion.engine.planner.decision import Planner
from pillion.engine.portable import default_threads
from pillion.engine.settings import Settings
from pillion.engine.state_layout import PAGE_TOKENS, CacheType, StateLayout
from pillion.engine.storage import atomic_path, cache_folder

CHUNK = 512
LONGEST_REPLY = 32
PEER_FACTOR = 1.25
SMALLEST_BOUND = 1e-4
PROSE_TOPICS = ("objects", "execmodel", "types")


@dataclass(frozen=True)
class Divergence:
    """In nats, over every position of the text."""

    mean: float
    percentile_99: float
    same_top_token: float

    @classmethod
    def of(cls, scores: NDArray[np.float64]) -> Divergence:
        divergences, agreements = scores.T
        return cls(float(divergences.mean()), float(np.percentile(divergences, 99)), float(agreements.mean()))


@dataclass(frozen=True)
class Comparison:
    model: str
    tokens: int
    pillion: Divergence
    llama_cpp: Divergence | None
    bound: float | None


def accuracy(
    name: options.ModelName,
    checkpoint: Annotated[str, typer.Argument(help="The hub name or folder that the model was converted from.")],
    python: Annotated[Path, typer.Option(help="A Python with torch, transformers and gguf.")] = Path(sys.executable),
    libllama: Annotated[Path | None, typer.Option(help="llama.cpp's shared library, to compare with.")] = None,
    text: Annotated[Path | None, typer.Option(help="Default: chapters of Python's language reference.")] = None,
    tokens: Annotated[int, typer.Option(min=1, max=32768, help="How much of the text to use.")] = 2000,
    device: Annotated[str, typer.Option(help="Where Pillion runs: cpu, auto or vulkan[:N].")] = "cpu",
    plan: Annotated[Path | None, typer.Option(help="A saved plan, in place of that.")] = None,
    cache_type: Annotated[CacheType, typer.Option(help="How Pillion stores keys and values.")] = "f16",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure the KL divergence from transformers in float32 on the file's own weights. Fails above the bound."""
    model, threads = Model(name), threads or default_threads()
    settings = Settings(threads=threads, device="auto" if plan else device, plan=plan, cache_type=cache_type)
    ids = model.tokenizer.encode(text.read_text("utf-8-sig", "replace") if text else _prose())[:tokens]
    if len(ids) < tokens:
        raise BenchmarkError(f"the text has {len(ids)} tokens, not {tokens}; give a longer --text or fewer --tokens")
    subject = [list(model.facts.sha256.values()), checkpoint, ids]
    reference = _kept(subject, lambda out: _run_transformers(python, model.path, checkpoint, ids, threads, out))
    ours = Divergence.of(score(reference, pillion_logits(model.graph, ids, settings)))
    peer = _peer_divergence(libllama, model.path, ids, threads, reference, subject) if libllama else None
    bound = max(PEER_FACTOR * peer.mean, SMALLEST_BOUND) if peer else None
    comparison = Comparison(model.title, tokens, ours, peer, bound)
    if as_json:
        options.print_json(comparison)
    else:
        tables.show([_table(comparison)])
    if bound and not ours.mean <= bound:
        raise BenchmarkError(f"the mean divergence of {ours.mean:.2e} is above the bound of {bound:.2e}")


def pillion_logits(graph: Graph, ids: Sequence[int], settings: Settings) -> Iterator[Floats]:
    layout = StateLayout(graph, settings.cache_type)
    decision = Planner(graph, layout, settings).decide()
    size, pools = min(CHUNK, decision.plan.batch_tokens), len(layout.pools)
    capacity = Capacity(size, size, len(ids), (ceil(len(ids) / PAGE_TOKENS),) * pools, slots=1)
    with closing(open_backend(decision, capacity)) as backend:
        # The last tokens go one by one, since a reply takes other kernels and perhaps another device.
        reply = len(ids) - min(len(ids) // 8, LONGEST_REPLY)
        for start, stop in pairwise([*range(0, reply, size), *range(reply, len(ids) + 1)]):
            chunk = ids[start:stop]
            pages = list(range(ceil((start + len(chunk)) / PAGE_TOKENS)))
            yield from backend.forward([Span(chunk, start, [pages] * pools, outputs=len(chunk))])
        if decision.plan.uses_gpu and not backend.name.startswith("vulkan"):
            raise BenchmarkError(f"the GPU was not used: {backend.name}")


def score(reference: Iterable[Floats], rows: Iterable[Floats]) -> NDArray[np.float64]:
    """For each position, KL(reference || row), and whether both favour the same token."""
    scores = []
    for expected, found in zip(reference, rows, strict=True):
        if len(expected) != len(found):
            raise BenchmarkError(f"the reference has a vocabulary of {len(expected)}, and the file of {len(found)}")
        log_p, log_q = _log_softmax(expected), _log_softmax(found)
        scores.append(((np.exp(log_p) * (log_p - log_q)).sum(), expected.argmax() == found.argmax()))
    return np.array(scores, np.float64)


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))


def _prose() -> str:
    """Every Python carries this text, though its releases edit it."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in PROSE_TOPICS for paragraph in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(re.sub(r"[*=-]{4,}", "", paragraph).split()) for paragraph in paragraphs)


def _kept(identity: object, write: Callable[[Path], None]) -> NDArray[Any]:
    """An array that is computed once and then read from the disk."""
    path = cache_folder("accuracy") / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.npy"
    if not path.exists():
        with atomic_path(path) as temporary:
            write(temporary)
    array: NDArray[Any] = np.load(path, mmap_mode="r")
    return array


def _run_transformers(python: Path, model: Path, checkpoint: str, ids: list[int], threads: int, out: Path) -> None:
    script = Path(__file__).with_name("accuracy_transformers.py")
    command = [python, "-P", script, model, checkpoint, out, str(threads)]
    result = subprocess.run([*map(str, command)], input=json.dumps(ids), capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise BenchmarkError(f"the reference failed in {python} (see --python): {cause}")


def _peer_divergence(
    library: Path, model: Path, ids: list[int], threads: int, reference: Floats, subject: object
) -> Divergence:
    def write(out: Path) -> None:
        with out.open("wb") as file:
            np.save(file, score(reference, llama_logits(library.resolve(), model, ids, CHUNK, threads)))

    return Divergence.of(_kept([subject, str(library.resolve()), library.stat().st_mtime_ns], write))


def _table(comparison: Comparison) -> tables.Table:
    engines = {"Pillion": comparison.pillion, "llama.cpp": comparison.llama_cpp}
    rows = [
        [engine, f"{found.mean:.2e}", f"{found.percentile_99:.2e}", f"{found.same_top_token:.2%}"]
        for engine, found in engines.items()
        if found
    ]
    rule = f"{PEER_FACTOR} times llama.cpp's mean, or {SMALLEST_BOUND:.0e} if that is larger"
    note = f"The bound is {comparison.bound:.2e}: {rule}." if comparison.bound else "The bound needs --libllama."
    title = f"{comparison.model}: KL divergence from transformers in float32, over {comparison.tokens:,} tokens"
    return tables.Table(title, ["Engine", "Mean", "99th percentile", "Same top token"], rows, [note])
