"""Moves state between the backend and the state folder."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from time import time

import numpy as np
from numpy.typing import NDArray

from pillion.engine import storage
from pillion.engine.cache.prefix_cache import Lease
from pillion.engine.cache.tree import common_length
from pillion.engine.errors import SnapshotError
from pillion.engine.events import CacheMiss
from pillion.engine.scheduling.job import Job
from pillion.engine.scheduling.worker import Worker
from pillion.engine.settings import Settings
from pillion.engine.snapshots.contents import only_first
from pillion.engine.snapshots.digest import ModelDigest
from pillion.engine.snapshots.folder import Entry, Folder
from pillion.engine.snapshots.format import Format, Header, Record, read_record, write_record
from pillion.engine.snapshots.index import Index
from pillion.engine.state_layout import PAGE_TOKENS, StateLayout

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_SLICE_BYTES = 16 << 20  # loaded between two steps of other requests, or fetched from a device at once


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SnapshotError(
            "a snapshot's name has up to 100 of the characters A-Z a-z 0-9 . _ - and starts with a letter or digit"
        )
    return name


class Store:
    """It hashes nothing and touches no folder until it is used."""

    def __init__(
        self,
        settings: Settings,
        model_paths: Sequence[Path],
        layout: StateLayout,
        vocabulary_size: int,
        device: str,
        worker: Worker,
    ) -> None:
        self.settings = settings
        self.root = storage.expand_home(settings.state_dir or storage.state_folder()).absolute()
        self.digest = ModelDigest(model_paths, self.root / "models", worker.needs_the_cores)
        self._layout = layout
        self._vocabulary_size = vocabulary_size
        self._device = device
        self._worker = worker
        self._indexes: dict[Folder, tuple[int | None, Index]] = {}

    @property
    def format(self) -> Format:
        """Waits for the model's hash, as do the folders."""
        return Format(self.digest.result(), self._layout, self._vocabulary_size)

    @cached_property
    def named(self) -> Folder:
        return Folder(self.root / "named", self.format)

    @cached_property
    def automatic(self) -> Folder:
        return Folder(self.root / "automatic", self.format)

    def close(self) -> None:
        self.digest.abandon()

    def resume_named(self, job: Job, name: str) -> None:
        self.resume_from(job, self.named.entry(checked_name(name)))

    def resume_from(self, job: Job, entry: Entry) -> None:
        """Lets the job start from a named snapshot. What follows from a foreign one stays apart from other requests."""
        job.miss = _miss(job, entry, f"the snapshot {entry.name!r}")
        if usable := self._usable(entry, array("I", job.tokens[: job.reusable])):
            job.stored, job.load, job.names_snapshot = usable, partial(self._load, self.named, entry), True
            if not self._is_own(entry):
                job.scope = f"{entry.name} {entry.header.created}"

    def resume_best(self, job: Job) -> None:
        """Lets the job start from whichever of our own snapshots covers most of it. It never waits for the hash."""
        hashing = self.digest.start()
        if hashing.done() and not hashing.exception():
            with suppress(SnapshotError):
                if best := self.best(job.tokens[: job.reusable]):
                    job.stored, folder, entry = best
                    job.load, job.miss = partial(self._load, folder, entry), _miss(job, entry, "the nearest snapshot")

    def best(self, tokens: Sequence[int]) -> tuple[int, Folder, Entry] | None:
        """The snapshot that covers the most of `tokens`, with how many. Less than a page is not worth opening one."""
        packed = array("I", tokens)
        search = Index.longest_within if self._worker.scheduler.cache.needs_checkpoints else Index.nearest
        found = [
            (usable, folder, entry)
            for folder in (self.named, self.automatic)
            if (entry := search(self._index(folder), packed)) and (usable := self._usable(entry, packed)) >= PAGE_TOKENS
        ]
        return max(found, key=lambda each: each[0], default=None)

    def header_for(self, tokens: Sequence[int]) -> Header:
        return Header(array("I", tokens), self._device, time(), imported=False)

    def file_bytes(self, header: Header) -> int:
        return len(self.format.encode_header(header)) + self.format.body_bytes(len(header.tokens))

    def write(self, path: Path, header: Header, job: Job) -> None:
        """Saves the state that a completed job has kept. The folder must be locked."""
        with storage.atomic_write(path) as file:
            if lease := job.lease:
                file.write(self.format.encode_header(header))
                for record, data in self._read_out(lease):
                    write_record(file, record, data)
            self._worker.confirm_state(job)
        self._worker.totals.snapshots_written += 1
        self._worker.totals.snapshot_bytes_written += self.file_bytes(header)

    def _read_out(self, lease: Lease) -> Iterator[tuple[Record, NDArray[np.uint8]]]:
        backend = self._worker.backend
        for pool, records in groupby(self.format.records(lease.position), attrgetter("pool")):
            if pool is None:
                yield next(records), backend.read_slot(lease.slot)
                continue
            at_once = max(1, _SLICE_BYTES // self._layout.pools[pool].page_bytes)
            while some := list(islice(records, at_once)):
                pages = backend.read_pages(pool, [lease.pages[pool][record.page] for record in some])
                for record, page in zip(some, pages, strict=True):
                    written = lease.position - record.page * PAGE_TOKENS
                    yield record, only_first(self._layout, pool, page, written) if written < PAGE_TOKENS else page

    def _index(self, folder: Folder) -> Index:
        version = folder.version()
        if version is None or folder not in self._indexes or self._indexes[folder][0] != version:
            self._indexes[folder] = version, Index(filter(self._is_own, folder.entries()))
        return self._indexes[folder][1]

    def _is_own(self, entry: Entry) -> bool:
        return not entry.header.imported and entry.header.device == self._device

    def _usable(self, entry: Entry, tokens: array[int]) -> int:
        shared = common_length(entry.header.tokens, tokens)
        whole_or_nothing = self._worker.scheduler.cache.needs_checkpoints
        return 0 if whole_or_nothing and shared < len(entry.header.tokens) else shared

    def _load(self, folder: Folder, chosen: Entry, lease: Lease) -> Iterator[None]:
        try:
            yield from self._read_into(folder, chosen, lease)
        except SnapshotError:
            if folder is self.automatic:
                with suppress(OSError):
                    chosen.path.unlink()
            raise

    def _read_into(self, folder: Folder, chosen: Entry, lease: Lease) -> Iterator[None]:
        """Fills in the pages that the lease does not have yet, and the slot."""
        backend, unbroken = self._worker.backend, 0
        wanted = range(lease.position // PAGE_TOKENS, len(lease.pages[0]))
        with folder.reading(chosen.name) as (entry, file):
            if entry.header != chosen.header:
                raise SnapshotError(f"the snapshot {chosen.name!r} was replaced while the request waited")
            body = file.tell()
            for record in self.format.records(len(entry.header.tokens)):
                if record.pool is not None and record.page not in wanted:
                    continue
                file.seek(body + record.offset)
                data = read_record(file, record)
                if record.pool is None:
                    backend.write_slot(lease.slot, data)
                else:
                    backend.write_page(record.pool, lease.pages[record.pool][record.page], data)
                unbroken += record.size
                if unbroken >= _SLICE_BYTES:
                    unbroken = 0
                    yield


def _miss(job: Job, entry: Entry, snapshot: str) -> CacheMiss | None:
    shared = common_length(entry.header.tokens, array("I", job.tokens))
    if shared < min(len(entry.header.tokens), job.prompt_tokens):
        return CacheMiss(shared, f"the prompt differs here from {snapshot}")
    return CacheMiss(shared, f"{snapshot} ends here, within the system prompt") if shared < job.system_tokens else None
