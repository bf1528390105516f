import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pillion.engine import Engine, SettingError
from pillion.engine.snapshots.digest import ModelDigest
from tests.support.engines import PATIENCE, recorded_logits, reference_engine, token_ids

AGENT = "You are a careful coding agent. " * 10


def ask(engine, question, system=AGENT):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return engine.chat(messages, max_tokens=2, seed=1).outcome


@pytest.fixture
def session(tiny_model, tmp_path):
    """One life of a server: it reads the prompts, and returns how much of each was cached."""

    def run(*prompts, family="llama", **settings):
        with reference_engine(tiny_model(family), state_dir=tmp_path, auto_snapshots=True, **settings) as engine:
            return [engine.complete(prompt, max_tokens=1).outcome.cached_tokens for prompt in prompts]

    return run


def saved(folder):
    return sorted(folder.glob("automatic/*.snapshot"), key=lambda path: path.stat().st_mtime)


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma3"])
def test_the_first_turn_after_a_restart_is_warm_and_exact(tiny_model, tmp_path, family):
    settings = {"threads": 1, "state_dir": tmp_path, "auto_snapshots": True}
    with Engine(tiny_model(family), threads=1) as engine, recorded_logits() as cold:
        ask(engine, "Why?")
    with Engine(tiny_model(family), **settings) as engine:
        ask(engine, "How?")
    with Engine(tiny_model(family), **settings) as engine, recorded_logits() as warm:
        outcome = ask(engine, "Why?")
    assert outcome.cached_tokens > len(AGENT)
    assert warm == cold
    assert (engine.status().totals.snapshots_restored, engine.status().totals.snapshots_written) == (1, 0)


def test_a_prefix_is_on_disk_without_a_shutdown_and_survives_a_kill(tiny_model, tmp_path, session, pytestconfig):
    serve = (
        "import sys; from tests.support.engines import *;"
        "engine = reference_engine(sys.argv[1], state_dir=sys.argv[2], auto_snapshots=True);"
        "engine.complete(token_ids(0, 600), max_tokens=1).wait(); sys.stdin.read()"
    )
    command = [sys.executable, "-c", serve, tiny_model("llama"), tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=pytestconfig.rootpath) as server:
        deadline = time.monotonic() + PATIENCE
        while not saved(tmp_path) and server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        server.kill()
    (leftover := tmp_path / "automatic/.cut-short.partial").touch()
    assert session(token_ids(0, 600)) == [599]
    assert not leftover.exists()


def test_a_system_prompt_with_a_clock_is_saved_up_to_the_clock_and_not_on_every_request(tiny_model, tmp_path):
    settings = {"state_dir": tmp_path, "auto_snapshots": True}
    with reference_engine(tiny_model("qwen35moe"), **settings) as engine:
        for minute in range(10, 16):
            ask(engine, "Hi", f"{AGENT}It is 10:{minute}. {AGENT}")
    assert engine.status().totals.snapshots_written == 2  # whole at first, and then the part that repeats
    with reference_engine(tiny_model("qwen35moe"), **settings) as engine:
        assert ask(engine, "Hi", f"{AGENT}It is 23:59. {AGENT}").cached_tokens > len(AGENT)


@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_a_growing_conversation_replaces_its_file_once_it_has_grown_enough(session, tmp_path, family):
    conversation = token_ids(0, 900)
    session(conversation[:100], family=family)
    assert saved(tmp_path) == []
    session(conversation[:520], family=family)
    (first,) = saved(tmp_path)
    session(conversation[:560], family=family)
    assert saved(tmp_path) == [first]
    session(conversation, family=family)
    assert len(saved(tmp_path)) == 1
    assert session(conversation, family=family) == [899]


def test_the_size_cap_removes_the_least_recently_used(session, tmp_path):
    first, second, third = (token_ids(seed, 520) for seed in range(3))
    session(first, second)
    cap = sum(path.stat().st_size for path in saved(tmp_path)) + 100
    for age, path in enumerate(saved(tmp_path)):
        os.utime(path, (time.time() - 100 + age,) * 2)
    session(first, third, state_size=cap)
    assert session(first, second, third, state_daily_writes=0) == [519, 0, 519]


def test_the_file_used_last_is_loaded_before_anybody_asks(tiny_model, session, tmp_path):
    session(token_ids(0, 520), token_ids(1, 600))
    os.utime(max(saved(tmp_path), key=os.path.getsize), (time.time() - 100,) * 2)
    with reference_engine(tiny_model("llama"), state_dir=tmp_path, auto_snapshots=True, parallel=1) as engine:
        engine.complete(token_ids(2, 10), max_tokens=0).wait()  # it has to wait for the only seat
        assert engine.status().cached_tokens == 520 + 10


def test_old_files_expire(session, tmp_path):
    session(token_ids(0, 520))
    os.utime(*saved(tmp_path), (time.time() - 2 * 86_400,) * 2)
    session(state_days=3)
    assert saved(tmp_path)
    session(state_days=1)
    assert not saved(tmp_path)


def test_the_cap_on_daily_writes_holds_across_restarts_until_the_next_day(session, tmp_path):
    session(token_ids(0, 520))
    cap = 2 * saved(tmp_path)[0].stat().st_size + 100
    session(token_ids(1, 520), token_ids(2, 520), state_daily_writes=cap)
    assert len(saved(tmp_path)) == 2
    (tmp_path / "automatic/written").write_text(f"2001-01-01 {cap}")
    session(token_ids(2, 520), state_daily_writes=cap)
    assert len(saved(tmp_path)) == 3


def test_a_damaged_file_costs_only_time_and_is_written_again(session, tmp_path, caplog):
    session(token_ids(0, 520))
    (path,) = saved(tmp_path)
    path.write_bytes(path.read_bytes()[:-50] + b"?" * 50)
    assert session(token_ids(0, 520)) == [0]
    assert "checksum" in caplog.text
    assert session(token_ids(0, 520)) == [519]


def test_engines_share_a_folder_at_the_same_time(tiny_model, session, tmp_path):
    def serve(engine, seed):
        with engine:
            for prompt in (token_ids(0, 520), token_ids(seed, 520)):
                engine.complete(prompt, max_tokens=1).wait()

    engines = [reference_engine(tiny_model("llama"), state_dir=tmp_path, auto_snapshots=True) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, engines, (1, 2, 3)))
    assert len(saved(tmp_path)) == 4
    assert session(*(token_ids(seed, 520) for seed in range(4))) == [519] * 4


def test_the_models_hash_is_computed_once(session, monkeypatch):
    session(token_ids(0, 520))
    monkeypatch.delattr(ModelDigest, "_compute")
    assert session(token_ids(0, 520)) == [519]


def test_an_unusable_state_folder_is_refused_at_the_start(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match="state folder"):
        reference_engine(tiny_model("llama"), state_dir=tmp_path / "file", auto_snapshots=True)
