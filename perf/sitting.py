"""The frame of a measurement that keeps no run folder: a quiet machine before and during it, and its output."""

from dataclasses import replace

from perf import load, machine, options, tables
from perf.errors import BenchmarkError


class Sitting:
    def __init__(self, threads: int | None) -> None:
        load.require_quiet_machine()
        self._watch = load.Watch()
        self.machine = machine.measure_machine(threads)
        self.threads = self.machine.threads

    def final_ceilings(self) -> machine.Ceilings:
        self.machine = machine.remeasure(self.machine)
        return self.machine.ceilings

    def publish(self, results: object, table: tables.Table, as_json: bool) -> None:
        if disturbance := self._watch.disturbance():
            raise BenchmarkError(f"the figures were discarded: {disturbance}")
        if as_json:
            options.print_json({"title": table.title, "machine": self.machine, "results": results})
        else:
            tables.show([replace(table, notes=[*table.notes, str(self.machine)])])
