"""A loaded model that any number of threads can ask for replies."""

import atexit
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from os import PathLike, fspath
from threading import Lock
from typing import Any, Self

from pillion.engine.backend_choice import choose_backend
from pillion.engine.cache.prefix_cache import PrefixCache
from pillion.engine.draft_model import draft_bytes, find_draft
from pillion.engine.errors import ContextOverflowError, RequestError
from pillion.engine.events import Progress
from pillion.engine.gpu.fallback import FallingBack
from pillion.engine.model import ModelFile, resolve
from pillion.engine.options import Conversation, Options, Source
from pillion.engine.planner.report import PlacementReport
from pillion.engine.recipes import build_graph
from pillion.engine.reply import Reply
from pillion.engine.scheduling.census import PoolCensus
from pillion.engine.scheduling.drafting import Drafter
from pillion.engine.scheduling.job import Job
from pillion.engine.scheduling.model_guessing import ModelGuesser
from pillion.engine.scheduling.pacing import first_pacer
from pillion.engine.scheduling.request import Stopwatch
from pillion.engine.scheduling.scheduler import Scheduler
from pillion.engine.scheduling.warming import map_weights
from pillion.engine.scheduling.worker import Worker
from pillion.engine.settings import Settings
from pillion.engine.snapshots.automatic import Saver
from pillion.engine.snapshots.named import Snapshots
from pillion.engine.snapshots.store import Store
from pillion.engine.state_layout import StateLayout
from pillion.engine.status import MemoryUse, Status
from pillion.engine.summary import summarise
from pillion.engine.text import Prompt, TextCodec

_CONVERSATION_FIELDS = {each.name for each in fields(Conversation)}
_NUMERIC = re.compile(rb" ?[\d:./-]+")


class Engine:
    """`model` is a GGUF path, a hub name or a safetensors folder, and `settings` are the fields of `Settings`."""

    def __init__(self, model: str | PathLike[str], *, progress: Progress | None = None, **settings: Any) -> None:
        self.settings = Settings(**settings)
        self._closing = Lock()
        with ExitStack() as opened:
            self._open(opened.enter_context(ModelFile(resolve(fspath(model), progress))), progress, opened)
            self._opened = opened.pop_all()
        # A thread that is still inside a kernel when the interpreter unmaps the weights would crash it.
        atexit.register(self.close)

    def _open(self, file: ModelFile, progress: Progress | None, opened: ExitStack) -> None:
        settings = self.settings
        graph = build_graph(file)
        self._codec = TextCodec(file.metadata, chat_template=settings.chat_template)
        opened.callback(self._codec.close)
        layout = StateLayout(graph, settings.cache_type)
        self.summary = summarise(file, graph, layout)
        self.name, self.path = self.summary.name, file.path

        draft = find_draft(file, settings, progress)
        decision, backend = choose_backend(graph, layout, settings, progress, partial(draft_bytes, draft))
        opened.callback(backend.close)
        memory = self._memory = decision.memory
        self.context = memory.capacity.context
        self._planned = decision.report()
        self._on_cpu = decision.report_after_failure() if decision.plan.uses_gpu else self._planned
        if draft:
            draft.open(self.context, graph.vocabulary_size)
            opened.callback(draft.close)

        cache = PrefixCache(memory.pools, memory.slots, memory.capacity.batch_tokens, backend)
        pacer = first_pacer(graph, memory.capacity.batch_tokens, settings.parallel, decision.plan.least_chunk)
        guesser = ModelGuesser(draft) if draft else None
        end_tokens = self._codec.tokenizer.end_tokens
        drafter = Drafter(end_tokens, cache.is_recurrent, guesser) if settings.speculation else None
        scheduler = Scheduler[Job](cache, memory.capacity, settings.parallel, pacer, drafter, self._is_numeric)
        self._worker = Worker(backend, scheduler, settings.queue)
        opened.callback(self._worker.stop)

        device = decision.device.partition(":")[0]  # state made on one kind is used on another only when named
        self._store = Store(settings, file.paths, layout, graph.vocabulary_size, device, self._worker)
        opened.callback(self._store.close)
        self.snapshots = Snapshots(self._store, self._worker, self._snapshot_prompt, self.context)
        self._saver = Saver(self._store, self._worker, settings) if settings.auto_snapshots else None
        if self._saver:
            opened.callback(self._saver.close)
        self._mapped = decision.read_from_file()
        opened.callback(self._mapped.clear)
        self._codec.tokenizer.wait_until_built()

    def warm_up(self) -> None:
        """Does now what would slow the first requests down. A program that asks one question gains nothing by it."""
        map_weights(self._mapped)
        if self._saver:
            self._saver.wait_for_preload()
        self._worker.warm_up()

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Reply:
        """Answers a conversation. `options` are the other fields of `Conversation`, and those of `Options`."""
        asked = {name: options.pop(name) for name in _CONVERSATION_FIELDS & options.keys()}
        return self.generate(Conversation(messages, **asked), Options(**options))

    def complete(self, prompt: str | Sequence[int], **options: Any) -> Reply:
        """Continues text or token ids. `options` are the fields of `Options`."""
        return self.generate(prompt, Options(**options))

    def generate(self, source: Source, options: Options) -> Reply:
        """Checks the request and queues it, or raises at once."""
        stopwatch = Stopwatch()
        prompt = self._prompt(source)
        generation = self._codec.generation(prompt, options)
        self._check_fit(prompt, wants_reply=options.max_tokens != 0)
        room = self.context if options.max_tokens is None else options.max_tokens
        job = Job(
            tokens=list(prompt.tokens),
            max_length=min(self.context, len(prompt.tokens) + room),
            priority=options.priority,
            scores_prompt=options.prompt_logprobs,
            reuses_prompt=options.cache_prompt,
            stopwatch=stopwatch,
            generation=generation,
        )
        job.note_boundaries(prompt)
        stopwatch.switch("restore")
        if options.snapshot is not None:
            self._store.resume_named(job, options.snapshot)
        if self.settings.auto_snapshots and not job.stored:
            self._store.resume_best(job)
        self._worker.submit(job)
        return Reply(job, self._worker)

    @property
    def chat_template(self) -> str:
        return self._codec.chat_template

    @property
    def placement(self) -> PlacementReport:
        """Where the model runs now."""
        backend = self._worker.backend
        return self._on_cpu if isinstance(backend, FallingBack) and not backend.on_gpu else self._planned

    def tokenize(self, text: str, *, bos: bool = True, special: bool = True) -> list[int]:
        return self._codec.tokenizer.encode(text, add_bos=bos, parse_special=special)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._codec.tokenizer.decode(tokens)

    def piece(self, token: int) -> bytes:
        return self._codec.tokenizer.piece(token)

    def render(self, conversation: Conversation) -> str:
        """The prompt that the chat template makes of it."""
        return self._prompt(conversation).text

    def count_tokens(self, source: Source) -> int:
        return len(self._prompt(source).tokens)

    def forget(self, tokens: Sequence[int]) -> int:
        """Drops the part of a sequence that no other shares from the prefix cache, and returns its length."""
        return self._worker.forget(self._prompt(tokens).tokens)

    def status(self) -> Status:
        """Never waits for a step, so its numbers may straddle one."""
        worker, memory = self._worker, self._memory
        cache = worker.scheduler.cache
        pools = (*cache.pools, cache.slots)
        requests = [job.status() for job in worker.jobs()]
        queued = sum(request.phase == "queued" for request in requests)
        return Status(
            backend=worker.backend.name,
            accepting=worker.accepting,
            context=self.context,
            parallel=self.settings.parallel,
            running=len(requests) - queued,
            queued=queued,
            queue_limit=self.settings.queue,
            cached_tokens=cache.tree.tokens,
            memory=MemoryUse(
                budget=memory.budget,
                weights=memory.weights,
                workspace=memory.workspace,
                state_capacity=sum(pool.size.count * pool.size.unit_bytes for pool in pools),
                state_active=sum(len(pool.pins) * pool.size.unit_bytes for pool in pools),
                state_cached=sum(pool.cached * pool.size.unit_bytes for pool in pools),
            ),
            totals=replace(
                worker.totals,
                pauses=worker.scheduler.pauses,
                checkpoints=cache.checkpoints_taken,
                evicted_tokens=cache.evicted_tokens,
            ),
            requests=requests,
        )

    def census(self) -> list[PoolCensus]:
        """Recounts every page and slot between two steps."""
        return self._worker.census()

    def drain(self, timeout: float | None = None) -> bool:
        """Refuses new requests from now on, and waits for the accepted ones. False if time ran out first."""
        self._worker.refuse_more()
        return self._worker.wait_until_idle(timeout)

    def close(self) -> None:
        """Cancels what is running, writes the automatic snapshots that are due and frees the model."""
        self._worker.refuse_more()
        self._worker.cancel_accepted()
        with self._closing:
            self._opened.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt(self, source: Source) -> Prompt:
        return self._codec.chat_prompt(source) if isinstance(source, Conversation) else self._codec.raw_prompt(source)

    def _snapshot_prompt(self, source: Source) -> Prompt:
        if isinstance(source, Conversation):
            prompt = self._codec.chat_prompt(source, reply_header=False)
        else:
            prompt = self._prompt(source)
            if self._worker.scheduler.cache.needs_checkpoints and len(prompt.tokens) > 1:
                # This very prompt will need its last token's logits, and the state could not step back for them.
                prompt = replace(prompt, tokens=prompt.tokens[:-1])
        self._check_fit(prompt, wants_reply=False)
        return prompt

    def _check_fit(self, prompt: Prompt, wants_reply: bool) -> None:
        if len(prompt.tokens) + wants_reply > self.context:
            raise ContextOverflowError(len(prompt.tokens), self.context)
        # Some files list more tokens than their embedding has rows.
        if (highest := max(prompt.tokens)) >= self.summary.vocabulary_size:
            raise RequestError(f"the model has no embedding for token {highest}", "prompt")

    def _is_numeric(self, token: int) -> bool:
        return _NUMERIC.fullmatch(self.piece(token)) is not None
