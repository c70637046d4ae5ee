"""One invocation of an experiment: check every variant, then run their repeats one at a time."""

import signal
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from recbench.errors import UsageError
from recbench.records import RunRecord, Status
from recbench.runner import worker
from recbench.runner.experiment import Experiment, Size
from recbench.runner.overrides import Config, merge
from recbench.runner.processes import Ranks, call_in_fresh_process
from recbench.tracking.spool import Spool
from recbench.tracking.step_file import StepReader
from recbench.tracking.store import Store
from recbench.tracking.upload import Upload
from recbench.tracking.uploader import keeping_spool_hint

_SECONDS_BETWEEN_POLLS = 0.5
_LOG_LINES_SHOWN = 15

OnProgress = Callable[[int, int | None], None]
"""Takes the steps done, and the steps planned if they are known."""


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, float]
    failure: str | None


@dataclass(frozen=True)
class _Checked:
    config_file: Path
    ranks: int


class Study:
    def __init__(self, experiment: Experiment, size: Size, overrides: list[Config], scratch: Path) -> None:
        self._experiment, self._size, self._overrides, self._scratch = experiment, size, overrides, scratch
        self._invocation = uuid.uuid4().hex
        self._checked: dict[str, _Checked] = {}

    def check(self, variant: str) -> list[str]:
        """Raises UsageError if the variant cannot train here, and returns its warnings."""
        naming = {"perf.experiment": self._experiment.name, "perf.run_name": variant}
        config = merge(
            {"trainer.enable_progress_bar": False},
            self._experiment.config(variant, self._size, self._overrides),
            naming | {"record": True},
        )
        config_file = self._scratch / f"{len(self._checked)}.yaml"
        config_file.write_text(yaml.safe_dump(config, sort_keys=False))
        try:
            ranks, warnings = call_in_fresh_process(worker.check, config_file)
        except UsageError as error:
            raise UsageError(f"{self._experiment.name}, variant {variant}: {error}") from None
        self._checked[variant] = _Checked(config_file, ranks)
        return warnings

    def run(self, variant: str, repeat: int, store: Store, on_progress: OnProgress) -> Outcome:
        """Whatever ends the run, its steps are uploaded. That waits until it is over, so as not to disturb it."""
        spool = Spool.new(store.uri)
        spool.create()
        spool.write_record(RunRecord(self._experiment.name, variant, time.time()))
        try:
            failure = self._train(self._checked[variant], spool, on_progress)
        except BaseException:
            self._upload(spool, "KILLED", variant, repeat, store)
            raise
        return Outcome(self._upload(spool, "FAILED" if failure else "FINISHED", variant, repeat, store), failure)

    def _train(self, checked: _Checked, spool: Spool, on_progress: OnProgress) -> str | None:
        reader, done = StepReader(spool.steps_file(0)), 0
        with Ranks(checked.ranks, checked.config_file, spool) as ranks:
            while not ranks.wait(_SECONDS_BETWEEN_POLLS):
                done += len(reader.read_new())
                on_progress(done, spool.read_record().planned_steps)
        if ranks.failure is None:
            return None
        rank, code = ranks.failure
        log = worker.log_file(spool, rank)
        tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:] if log.exists() else []
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return "\n".join([f"Rank {rank} {ending}. The run's artifact {log.name} ends:", *tail])

    def _upload(self, spool: Spool, status: Status, variant: str, repeat: int, store: Store) -> dict[str, float]:
        record = spool.read_record()
        record.experiment, record.name = self._experiment.name, variant
        record.tags |= {
            "recbench.invocation": self._invocation,
            "recbench.repeat": str(repeat),
            "recbench.size": self._size,
        }
        if extends := self._experiment.variants[variant].extends:
            record.tags["recbench.extends"] = extends
        spool.write_record(record)
        spool.end(status)
        try:
            return Upload(store, spool).finish()
        except Exception as error:
            raise UsageError(f"The upload failed: {error}\n{keeping_spool_hint(spool)}") from None
