"""The accuracy command, with the NumPy backend standing in for transformers and llama.cpp."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from perf import accuracy
from perf.errors import BenchmarkError
from perf.model import Model
from pillion.engine.state_layout import StateLayout
from tests.support.reference_backend import ReferenceBackend
from tests.support.sequences import all_logits, capacity_for

LIBRARY = Path(__file__)


def exact_logits(path, ids):
    graph = Model(str(path)).graph
    layout = StateLayout(graph)
    return all_logits(ReferenceBackend(graph, layout, capacity_for(layout, len(ids)), exact_cache=True), layout, ids)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(accuracy, "cache_folder", lambda _: tmp_path)


@pytest.fixture
def references(monkeypatch):
    """Lists the references as they are run."""
    runs = []

    def transformers(python, model, checkpoint, ids, threads, out):
        runs.append("transformers")
        with out.open("wb") as file:
            np.save(file, exact_logits(model, ids))

    def llama(library, model, ids, chunk, threads):
        runs.append("llama.cpp")
        return exact_logits(model, ids)

    monkeypatch.setattr(accuracy, "_run_transformers", transformers)
    monkeypatch.setattr(accuracy, "llama_logits", llama)
    monkeypatch.setattr(accuracy, "CHUNK", 48)
    return runs


def test_the_divergence_runs_from_the_reference():
    scores = accuracy.score(np.log([[0.6, 0.4], [0.6, 0.4]]), np.log([[0.1, 0.9], [0.6, 0.4]]) + 1000)
    assert scores == pytest.approx(np.array([[0.6 * math.log(6) + 0.4 * math.log(4 / 9), 0], [0, 1]]))


def test_references_are_computed_once_for_each_text(references, tiny_model, capsys):
    for tokens in (100, 100, 99):
        accuracy.accuracy(str(tiny_model()), "original", libllama=LIBRARY, tokens=tokens, threads=1, as_json=True)
        report = json.loads(capsys.readouterr().out)
        assert 0 < report["pillion"]["mean"] < report["bound"] == 1e-4
    assert references == ["transformers", "llama.cpp"] * 2


@pytest.mark.parametrize("fault", [lambda row: row[::-1], lambda row: row * np.nan])
def test_wrong_logits_fail_the_bound(references, tiny_model, monkeypatch, capsys, fault):
    right = accuracy.pillion_logits
    monkeypatch.setattr(accuracy, "pillion_logits", lambda *arguments: map(fault, right(*arguments)))
    with pytest.raises(BenchmarkError, match=r"above the bound of 1\.00e-04"):
        accuracy.accuracy(str(tiny_model()), "original", libllama=LIBRARY, tokens=20, threads=1)
    assert "llama.cpp" in capsys.readouterr().out


def test_a_short_text_is_refused(tiny_model, tmp_path):
    text = tmp_path / "short.txt"
    text.write_text("Too short.")
    with pytest.raises(BenchmarkError, match="not 2000"):
        accuracy.accuracy(str(tiny_model()), "original", text=text)


def test_a_failed_reference_is_explained_and_not_kept(tiny_model, tmp_path):
    with pytest.raises(BenchmarkError, match="see --python"):
        accuracy.accuracy(str(tiny_model()), str(tmp_path / "nothing"), Path(sys.executable), tokens=5)
    assert not list(tmp_path.iterdir())
