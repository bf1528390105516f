"""The one thread that takes the steps. Other threads only leave it messages."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Condition, Event, Thread

from pillion.engine.backend import Backend
from pillion.engine.errors import BusyError, ClosedError, PillionError, StateLostError
from pillion.engine.events import Outcome
from pillion.engine.scheduling.census import PoolCensus, take_census
from pillion.engine.scheduling.job import Job
from pillion.engine.scheduling.scheduler import Scheduler
from pillion.engine.scheduling.stepper import Stepper
from pillion.engine.scheduling.warming import fill_reserve, rehearse
from pillion.engine.status import Totals

_LONGEST_RETRY = 60
_SETTLING_SECONDS = 0.05  # a program that asks one question has closed the engine by then


class Worker:
    def __init__(self, backend: Backend, scheduler: Scheduler[Job], queue_limit: int) -> None:
        self.backend = backend
        self.scheduler = scheduler
        self.totals = Totals()
        self.accepting = True
        self.stepper = Stepper(backend, scheduler, self.totals, self._announce)
        self._queue_limit = queue_limit
        self._accepted: dict[Job, None] = {}  # for callers, and not ended
        self._lock = Condition()  # guards `_accepted`, `accepting`, `_stopped` and the totals of requests
        self._stopped = self._warming = False
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = Thread(target=self._run, name="pillion-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._stopped or not (self.accepting or job.in_background):
                raise ClosedError("the engine is shutting down")
            if not job.in_background:
                if len(self._accepted) >= self.scheduler.seats + self._queue_limit:
                    self.totals.count_request("refused")
                    message = f"the engine is busy with {len(self._accepted)} requests, and its queue is full"
                    raise BusyError(message, self._retry_after())
                self._accepted[job] = None
            job.stopwatch.switch("queue")
            self._inbox.put(partial(self.stepper.add, job))

    def cancel(self, job: Job) -> None:
        """Takes no lock, so the garbage collector may call it."""
        if not job.ended.is_set() or job.keeps_state:
            self._inbox.put(partial(self.stepper.cancel, job))

    def cancel_accepted(self) -> None:
        self._inbox.put(lambda: self._cancel_each(self.jobs()))

    @contextmanager
    def completed(self, job: Job) -> Iterator[bool]:
        """Runs the job, and tells whether it got to its end. If it keeps its state, the block may then read that."""
        self.submit(job)
        try:
            yield job.outcome().finish_reason != "cancelled"
        finally:
            self.cancel(job)

    def forget(self, tokens: list[int]) -> int:
        return self._call(lambda: self.scheduler.cache.forget(tokens)) or 0

    def census(self) -> list[PoolCensus]:
        def count() -> list[PoolCensus]:
            leases = [job.lease for job in (*self.scheduler.running, *self.stepper.lent) if job.lease]
            return take_census(self.scheduler.cache, leases)

        return self._call(count) or []

    def warm_up(self) -> None:
        self._warming = True
        try:
            self._call(lambda: rehearse(self.scheduler, self.backend))
            self._call(self._fill_reserve)
        finally:
            self._warming = False

    def needs_the_cores(self) -> bool:
        """Whether somebody is waiting for a reply, or for the warm-up to end."""
        return self._warming or bool(self.jobs())

    def confirm_state(self, job: Job) -> None:
        """Raises unless what was just read of a completed job's state can be trusted."""
        caught_up = Event()
        self._inbox.put(caught_up.set)
        caught_up.wait()
        if not job.lease:
            raise StateLostError("the device was lost while its state was being read; try again")

    def jobs(self) -> list[Job]:
        with self._lock:
            return list(self._accepted)

    def refuse_more(self) -> None:
        with self._lock:
            self.accepting = False

    def wait_until_idle(self, timeout: float | None) -> bool:
        with self._lock:
            return self._lock.wait_for(lambda: not self._accepted, timeout)

    def stop(self) -> None:
        """Cancels what is left, and returns once no thread uses the backend."""
        with self._lock:
            self.accepting, self._stopped = False, True
            self._inbox.put(lambda: self._cancel_each(self.scheduler.waiting + self.scheduler.running))
        self._thread.join()

    def _call[Result](self, action: Callable[[], Result]) -> Result | None:
        """Runs `action` between two steps and waits for it. None if the engine has stopped, or lost its state in it."""
        done: Future[Result | None] = Future()

        def run() -> None:
            result = None
            try:
                result = action()
            finally:
                done.set_result(result)

        with self._lock:
            if self._stopped:
                return None
            self._inbox.put(run)
        return done.result()

    def _run(self) -> None:
        scheduler, inbox = self.scheduler, self._inbox
        while True:
            try:
                if not inbox.empty():
                    inbox.get()()
                elif scheduler.has_work:
                    self.stepper.step()
                elif self.stepper.lent or not self._stopped:
                    self._await_message()()
                elif inbox.empty():
                    return
            except StateLostError:
                self.stepper.start_over()
            except Exception as error:
                self._break_down(error)

    def _await_message(self) -> Callable[[], None]:
        if self.totals.steps:
            with suppress(Empty):
                return self._inbox.get(timeout=_SETTLING_SECONDS)
            self._fill_reserve()
        return self._inbox.get()

    def _fill_reserve(self) -> None:
        try:
            for _ in fill_reserve(self.scheduler.cache, self.backend, self.scheduler.parallel):
                if not self._inbox.empty():
                    return
        except StateLostError:
            self.stepper.start_over()  # but not another try: a backend recovers only when it is next asked to change

    def _cancel_each(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.stepper.cancel(job)

    def _break_down(self, error: Exception) -> None:
        """The scheduler's books can no longer be trusted, but nobody may be left waiting."""
        with self._lock:
            self.accepting, self._stopped = False, True
        self.stepper.abandon(self.jobs(), error)

    def _announce(self, job: Job, result: Outcome | PillionError) -> None:
        """The caller is told last, so it finds its place in the queue free and the totals up to date."""
        job.stopwatch.switch("queue")
        job.result = result
        with self._lock:
            self._accepted.pop(job, None)
            if job.generation:
                job.add_to(self.totals)
            job.ended.set()
            job.deltas.put(None)
            self._lock.notify_all()

    def _retry_after(self) -> int:
        """About how long it takes for one of the running requests to end."""
        served = sum(count for ending, count in self.totals.requests.items() if ending != "refused")
        seconds = (self.totals.seconds.prefill + self.totals.seconds.decode) / max(served * self.scheduler.seats, 1)
        return min(max(round(seconds), 1), _LONGEST_RETRY)
