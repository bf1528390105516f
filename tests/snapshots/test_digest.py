import hashlib
from threading import Event

from pillion.engine.snapshots import digest
from tests.support.engines import PATIENCE


def test_hashing_gives_way_to_replies_until_somebody_waits_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_PIECE", 10)
    monkeypatch.setattr(digest, "_PAUSE_SECONDS", None)
    model, asked = tmp_path / "model", Event()
    model.write_bytes(bytes(range(100)))
    hashing = digest.ModelDigest([model], tmp_path / "state" / "models", is_busy=lambda: asked.set() or True)
    future = hashing.start()
    assert asked.wait(PATIENCE) and not future.done()
    assert hashing.result() == hashlib.sha256(model.read_bytes()).hexdigest()
