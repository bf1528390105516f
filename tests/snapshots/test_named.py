import errno
import hashlib
import io
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from pillion.engine import (
    CacheMiss,
    Conversation,
    Engine,
    GenerationError,
    SnapshotError,
    SnapshotNotFoundError,
    SnapshotSpaceError,
)
from pillion.engine.errors import StateLostError
from pillion.engine.snapshots import store
from tests.support.engines import Gate, backend_of, recorded_logits, reference_engine, token_ids
from tests.support.snapshot_files import SnapshotFile

PROMPT = token_ids(0, 150)
LONGER = PROMPT + token_ids(1, 20)
FAMILIES = ["llama", "qwen35moe", "gemma3"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")


@pytest.fixture
def engine(tiny_model, tmp_path):
    with reference_engine(tiny_model("qwen35moe"), state_dir=tmp_path / "state") as engine:
        engine.snapshots.create("kept", PROMPT)
        yield engine


def exported(engine, name="kept"):
    with engine.snapshots.export(name) as file:
        return file.read()


def files_in(engine):
    return {path: path.read_bytes() for path in Path(engine.settings.state_dir).rglob("*") if path.is_file()}


def cached_tokens(engine, prompt=LONGER, **options):
    return engine.complete(prompt, max_tokens=1, **options).outcome.cached_tokens


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_snapshot_continues_elsewhere_with_the_logits_of_a_cold_run(tiny_model, tmp_path, family, cache_type):
    settings = {"threads": 1, "cache_type": cache_type}
    with Engine(tiny_model(family), state_dir=tmp_path / "here", **settings) as engine:
        with recorded_logits() as cold:
            engine.complete(LONGER, max_tokens=5, seed=1).wait()
        created = engine.snapshots.create("agent", PROMPT)
        data = exported(engine, "agent")
    assert (created.tokens, created.bytes) == (150 if family == "llama" else 149, len(data))
    with Engine(tiny_model(family), state_dir=tmp_path / "there", **settings) as engine, recorded_logits() as warm:
        assert engine.snapshots.import_from("copy", io.BytesIO(data)).imported
        outcome = engine.complete(LONGER, max_tokens=5, seed=1, snapshot="copy").outcome
    assert outcome.cached_tokens == created.tokens
    assert warm == cold


def test_create_list_replace_restore_and_delete(engine):
    system = [{"role": "system", "content": "Be brief. " * 10}]
    engine.snapshots.create("slot_0.bin", "replaced below")
    created = engine.snapshots.create("slot_0.bin", Conversation(system))
    assert engine.snapshots.list() == [engine.snapshots.info("kept"), created]
    with reference_engine(engine.path, state_dir=engine.settings.state_dir) as restarted:
        assert restarted.status().cached_tokens == 0
        assert restarted.snapshots.restore("slot_0.bin") == created
        reply = restarted.chat([*system, {"role": "user", "content": "Hi"}], max_tokens=1)
        assert reply.outcome.cached_tokens == created.tokens > 100
        restarted.snapshots.delete("slot_0.bin")
    assert [info.name for info in engine.snapshots.list()] == ["kept"]
    assert engine.status().memory.state_active == 0


def test_full_attention_uses_any_prefix_of_a_snapshot_and_loads_it_in_slices(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SLICE_BYTES", 1)
    with reference_engine(tiny_model(), state_dir=tmp_path) as engine:
        engine.snapshots.create("long", token_ids(0, 500))
        engine.forget(token_ids(0, 500))
        with Gate(engine) as gate:
            streaming = engine.complete(token_ids(1, 5), ignore_eos=True)
            gate.reached()
            loading = engine.complete(token_ids(0, 500)[:300] + PROMPT, max_tokens=1, snapshot="long")
            sizes = []
            for _ in range(6):
                gate.let_through()
                sizes.append(len(gate.reached()))
            streaming.cancel()
        assert sizes == [1] * 5 + [2]
        assert loading.outcome.cached_tokens == 300


def test_a_prompt_that_leaves_its_snapshot_is_told_where(engine):
    engine.forget(PROMPT[:-1])
    outcome = engine.complete(PROMPT[:100] + LONGER, max_tokens=1, snapshot="kept").outcome
    assert outcome.cached_tokens == 0
    assert outcome.cache_miss == CacheMiss(100, "the prompt differs here from the snapshot 'kept'")


def test_an_imported_snapshot_serves_only_requests_that_name_it(engine):
    engine.snapshots.import_from("foreign", io.BytesIO(exported(engine)))
    engine.snapshots.delete("kept")
    with reference_engine(engine.path, state_dir=engine.settings.state_dir, auto_snapshots=True) as server:
        server.snapshots.restore("foreign")
        assert cached_tokens(server, LONGER + token_ids(2, 500), snapshot="foreign") == 149
        assert cached_tokens(server) == 0
    assert server.status().totals.snapshots_written == 0


def test_a_snapshot_from_another_device_serves_only_requests_that_name_it(engine):
    settings = {"state_dir": engine.settings.state_dir, "auto_snapshots": True}
    with reference_engine(engine.path, reported_device="vulkan", **settings) as other:
        assert (cached_tokens(other, snapshot="kept"), cached_tokens(other)) == (149, 0)
    with reference_engine(engine.path, **settings) as same:
        assert cached_tokens(same) == 149


def test_an_import_that_overflows_fails_only_the_request_that_names_it(engine):
    hostile = SnapshotFile.parse(exported(engine))
    hostile.records[-1] = np.full(len(hostile.records[-1]) // 4, 3e38, np.float32).tobytes()
    with Engine(engine.path, threads=1, state_dir=engine.settings.state_dir) as server:
        with recorded_logits() as before:
            cached_tokens(server, PROMPT[:9])
        server.forget(PROMPT[:9])
        server.snapshots.import_from("hostile", io.BytesIO(hostile.encode()))
        with pytest.raises(GenerationError):
            cached_tokens(server, snapshot="hostile")
        with recorded_logits() as after:  # in the page and the slot that were just freed
            assert cached_tokens(server, PROMPT[:9]) == 0
    assert before == after


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_page_held_before_never_reaches_the_file(tiny_model, tmp_path, family, cache_type):
    records = []
    for residue in (0, 0xAB):
        with reference_engine(tiny_model(family), state_dir=tmp_path, cache_type=cache_type, context=256) as engine:
            for pool in backend_of(engine).pools:
                pool[:8] = residue
            engine.snapshots.create("kept", PROMPT)
            records.append(SnapshotFile.parse(exported(engine)).records)
    assert records[0] == records[1]


def edited(**changes):
    def edit(data):
        file = SnapshotFile.parse(data)
        for name, change in changes.items():
            setattr(file, name, change(getattr(file, name)))
        return file.encode()

    return edit


def flipped(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def swapped_pages(data):
    records = SnapshotFile.parse(data).records
    start, size = data.index(records[0]), len(records[0]) + 4
    return data[:start] + data[start + size : start + 2 * size] + data[start : start + size] + data[start + 2 * size :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:-1], "cut off"),
        (lambda data: data + b"\0", "more bytes"),
        (lambda data: b"GGUF" + data, "not a Pillion snapshot"),
        (flipped(19), "impossible size"),
        (flipped(500), "checksum"),
        (flipped(-100), "checksum"),
        (swapped_pages, "checksum"),
        (edited(version=lambda _: 2), "version 2"),
        (edited(header=lambda _: []), "lacks a field"),
        (edited(header=lambda header: header | {"created": float("nan")}), "lacks a field"),
        (edited(header=lambda header: header | {"cache": header["cache"] | {"type": "q8_0"}}), "cache settings"),
        (edited(tokens=lambda tokens: [512, *tokens[1:]]), "vocabulary"),
        (edited(records=lambda records: [b"\x00\x7c" + records[0][2:], *records[1:]]), "not finite"),
        (edited(records=lambda records: [*records[:-1], records[-1][:-4] + b"\xff" * 4]), "not finite"),
    ],
)
def test_a_bad_import_is_explained_and_changes_nothing(engine, damage, message):
    before = files_in(engine)
    with pytest.raises(SnapshotError, match=message):
        engine.snapshots.import_from("kept", io.BytesIO(damage(exported(engine))))
    assert files_in(engine) == before


def test_a_fine_tune_that_differs_in_one_weight_is_another_model(engine, tmp_path):
    weights = bytearray(engine.path.read_bytes())
    assert SnapshotFile.parse(exported(engine)).header["model"] == hashlib.sha256(weights).hexdigest()
    path = Path(shutil.copy(engine.path, tmp_path))
    with reference_engine(path, state_dir=engine.settings.state_dir) as copy:
        assert len(copy.snapshots.list()) == 1
    weights[len(weights) // 8 * 4] ^= 1
    path.write_bytes(weights)
    with reference_engine(path, state_dir=engine.settings.state_dir) as tuned:
        assert tuned.snapshots.list() == []
        with pytest.raises(SnapshotError, match="another model"):
            tuned.snapshots.import_from("kept", io.BytesIO(exported(engine)))


def test_a_file_damaged_on_disk_fails_the_request_that_names_it_and_leaves_no_state(engine):
    (path,) = Path(engine.settings.state_dir).rglob("*.snapshot")
    path.write_bytes(flipped(-100)(path.read_bytes()))
    with reference_engine(engine.path, state_dir=engine.settings.state_dir) as restarted:
        with pytest.raises(SnapshotError, match="checksum"):
            cached_tokens(restarted, snapshot="kept")
        status = restarted.status()
        assert (status.cached_tokens, status.memory.state_active, status.memory.state_cached) == (0, 0, 0)


def uses_of(engine, name):
    snapshots = engine.snapshots
    return [
        lambda: snapshots.info(name),
        lambda: snapshots.restore(name),
        lambda: snapshots.export(name),
        lambda: snapshots.delete(name),
        lambda: engine.complete("Hello", snapshot=name),
        lambda: snapshots.create(name, "Hello"),
        lambda: snapshots.import_from(name, io.BytesIO(exported(engine))),
    ]


@pytest.mark.parametrize("name", ["", "..", "../kept", "a/b", "a\\b", "kept\n", "a\0", "C:x", "é", "x" * 101])
def test_a_hostile_name_is_refused(engine, name):
    before = files_in(engine)
    for use in uses_of(engine, name):
        with pytest.raises(SnapshotError, match="a snapshot's name"):
            use()
    assert files_in(engine) == before


def test_an_unknown_name_is_not_found(engine):
    for use in uses_of(engine, "absent")[:5]:
        with pytest.raises(SnapshotNotFoundError, match="absent"):
            use()


@posix_only
def test_a_link_in_a_snapshots_place_is_never_followed(engine, tmp_path):
    (path,) = Path(engine.settings.state_dir).rglob("*.snapshot")
    path.with_name(path.name.replace("kept", "link")).symlink_to(shutil.copy(path, tmp_path))
    before = files_in(engine)
    for use in uses_of(engine, "link"):
        with pytest.raises(SnapshotError, match="symbolic link"):
            use()
    assert [info.name for info in engine.snapshots.list()] == ["kept"]
    assert files_in(engine) == before


@posix_only
def test_only_the_owner_can_read_the_state_folder(engine):
    root = Path(engine.settings.state_dir)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700, 0o600}


def test_a_full_disk_changes_nothing(engine, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files_in(engine)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(SnapshotSpaceError, match="disk"):
        engine.snapshots.create("kept", LONGER)
    assert files_in(engine) == before


def test_a_snapshot_is_abandoned_if_the_device_is_lost_while_it_is_read(engine, monkeypatch):
    backend, before = backend_of(engine), files_in(engine)
    forward, read_slot = backend.forward, backend.read_slot

    def lose_once(spans):
        backend.forward = forward
        raise StateLostError("injected")

    def read_during_a_loss(slot):
        backend.forward = lose_once
        cached_tokens(engine)
        return read_slot(slot)

    monkeypatch.setattr(backend, "read_slot", read_during_a_loss)
    with pytest.raises(StateLostError, match="try again"):
        engine.snapshots.create("kept", LONGER)
    assert files_in(engine) == before
    assert cached_tokens(engine, snapshot="kept") == 149


def test_the_quota_refuses_before_computing_and_counts_a_replaced_snapshot_once(engine):
    quota = engine.snapshots.info("kept").bytes + 100
    with reference_engine(engine.path, state_dir=engine.settings.state_dir, snapshot_quota=quota) as limited:
        for use in uses_of(limited, "second")[5:]:
            with pytest.raises(SnapshotSpaceError, match="quota"):
                use()
        assert limited.status().totals.steps == 0
        limited.snapshots.create("kept", token_ids(1, 150))


def test_an_engine_that_uses_no_snapshots_leaves_the_state_folder_alone(tiny_model, tmp_path):
    with reference_engine(tiny_model(), state_dir=tmp_path / "state") as engine:
        cached_tokens(engine, token_ids(0, 600))
    assert not (tmp_path / "state").exists()


def test_a_version_1_file_still_opens_and_continues(tmp_path):
    """Both files are kept as they were written; never make them again."""
    folder = Path(__file__).parent / "version-1"
    data = (folder / "hybrid.snapshot").read_bytes()
    prompt = [*SnapshotFile.parse(data).tokens, 65]
    with reference_engine(folder / "hybrid.gguf", state_dir=tmp_path) as engine:
        engine.snapshots.import_from("old", io.BytesIO(data))
        logits = []
        for snapshot, cached in (("old", len(prompt) - 1), (None, 0)):
            with recorded_logits() as record:
                assert cached_tokens(engine, prompt, snapshot=snapshot) == cached
            logits.append(np.frombuffer(record[tuple(prompt)], np.float32))
    assert logits[0] == pytest.approx(logits[1], abs=0.01)
