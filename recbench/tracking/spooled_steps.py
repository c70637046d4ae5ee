"""A spool's rows and their summary, which need no store."""

import pandas as pd

from recbench.records import StepRow
from recbench.tracking.plan import complete_plan
from recbench.tracking.spool import Spool
from recbench.tracking.step_file import StepReader
from recbench.tracking.summary import across_ranks, summarize, to_frame


class SpooledSteps:
    def __init__(self, spool: Spool, earlier: pd.DataFrame | None = None) -> None:
        """Its steps are numbered on from those of the `earlier` rows."""
        self.rows = to_frame([]) if earlier is None else earlier
        self.first_step = int(self.rows["step"].max()) + 1 if len(self.rows) else 0
        self._spool = spool
        self._readers = [StepReader(spool.steps_file(rank)) for rank in range(spool.read_record().ranks)]

    @property
    def ranks(self) -> int:
        """How many have left rows."""
        return self.rows["rank"].nunique()

    @property
    def has_every_rank(self) -> bool:
        return self.ranks == len(self._readers)

    @property
    def damaged_ranks(self) -> list[int]:
        return [rank for rank, reader in enumerate(self._readers) if reader.damaged]

    def read_so_far(self) -> pd.DataFrame:
        """The steps that every rank has finished."""
        return self._add([row for reader in self._readers for row in reader.read_new()])

    def read_to_end(self) -> pd.DataFrame:
        """For a run that is over. One that was killed while it was traced has some rows only among the held ones."""
        self.read_so_far()
        held = (StepReader(self._spool.held_steps_file(rank)) for rank in range(len(self._readers)))
        return self._add([row for reader in held for row in reader.read_new()])

    def summarize(self, steps: pd.DataFrame) -> dict[str, float]:
        summary = summarize(steps, self.ranks, self._spool.read_record().peak_tflops)
        return summary | complete_plan(self._spool.artifacts, self.rows)

    def _add(self, rows: list[StepRow]) -> pd.DataFrame:
        new = to_frame([row for row in rows if row.get("end_time")])  # A power cut can leave zeros at a file's end.
        new["step"] += self.first_step
        self.rows = pd.concat([self.rows, new], ignore_index=True).drop_duplicates(["rank", "step"])
        return across_ranks(self.rows)


def final_metrics(spool: Spool) -> dict[str, float]:
    """The summary and the last quality metrics of a run that is over."""
    spooled = SpooledSteps(spool)
    metrics = spooled.summarize(spooled.read_to_end())
    for entry in spool.read_metrics():
        metrics |= entry["metrics"]
    return metrics
