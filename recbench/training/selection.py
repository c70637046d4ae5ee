"""Chooses the weights on the validation split, and reports them on the test split."""

import math
from collections.abc import Callable

from lightning.pytorch import Trainer

from recbench.data import RecData
from recbench.errors import UsageError, suggest

_LESS_IS_BETTER = ("val/loss", "val/ne")


class Selection:
    """Tests whenever validation improves. That spares a copy of the tables, and the test has no say in the choice."""

    def __init__(self, metric: str) -> None:
        if not metric.startswith("val/"):
            raise UsageError(f"model.select_by must be a validation metric, such as val/ndcg_at_10, not {metric!r}.")
        self.metric = metric
        self.chosen: dict[str, float] = {}
        """The metrics of the best weights so far."""
        self._sign = -1 if metric in _LESS_IS_BETTER else 1
        self._best = metric.replace("val/", "val/best_", 1)

    def check(self, trainer: Trainer, data: RecData) -> None:
        if not (trainer.limit_val_batches and data.batch_count("val") and data.batch_count("test")):
            raise UsageError("model.select_by needs validation and test data. Add them, or set it to null.")

    def consider(self, results: dict[str, float], step: int, test: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Takes a validation's results, which are the same on every rank."""
        if self.metric not in results:
            raise UsageError(f"model.select_by: validation gave no {self.metric}. {suggest(self.metric, results)}")
        value = results[self.metric]
        if self._sign * value > self._sign * self.chosen.get(self._best, -self._sign * math.inf):
            self.chosen = test() | {self._best: value, "val/best_step": step}
        return self.chosen

    def protocol(self) -> dict[str, str]:
        return {"selection": f"test metrics are those of the weights with the best {self.metric}, after val/best_step"}
