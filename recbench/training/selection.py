"""Chooses the weights on the validation split, and reports them on the test split."""

import math
import warnings
from collections.abc import Callable

from lightning.pytorch import Trainer

from recbench.data import InteractionLog, RecData
from recbench.errors import UsageError, suggest
from recbench.training.checks import limited

Metrics = dict[str, float]

_LESS_IS_BETTER = ("val/loss", "val/ne")


class Selection:
    """Tests whenever validation improves. That spares a copy of the tables, and the test has no say in the choice."""

    def __init__(self, metric: str) -> None:
        if not metric.startswith("val/"):
            raise UsageError(f"model.select_by must be a validation metric, such as val/ndcg_at_10, not {metric!r}.")
        self.metric = metric
        self.chosen: Metrics = {}
        """The metrics of the best weights so far."""
        self._test_batches = 0
        self._sign = -1 if metric in _LESS_IS_BETTER else 1
        self._best = metric.replace("val/", "val/best_", 1)

    def check(self, trainer: Trainer, data: RecData) -> None:
        self._test_batches = limited(data.batch_count("test"), trainer.limit_test_batches)
        if not (trainer.limit_val_batches and data.batch_count("val") and self._test_batches):
            raise UsageError("model.select_by needs validation and test data. Add them, or set it to null.")
        if isinstance(data, InteractionLog) and data.held_out["val"] == data.held_out["test"]:
            raise UsageError(
                f"Under {data.holdout}, model.select_by would choose the weights on the test items themselves. "
                "Set data.holdout to leave_two_out."
            )

    def consider(self, results: Metrics, step: int, test: Callable[[int], Metrics]) -> Metrics:
        """Takes a validation's results, which are the same on every rank. `test` takes its number of batches."""
        if self.metric not in results:
            raise UsageError(f"model.select_by: validation gave no {self.metric}. {suggest(self.metric, results)}")
        value = results[self.metric]
        if self._sign * value > self._sign * self.chosen.get(self._best, -self._sign * math.inf):
            self.chosen = test(self._test_batches) | {self._best: value, "val/best_step": step}
        return self.chosen

    def warn_if_none_chosen(self) -> None:
        if not self.chosen:
            warnings.warn(
                f"model.select_by chose no weights, so there are no test metrics: training ended before a validation "
                f"gave a number for {self.metric}. Train for longer, or validate more often.",
                stacklevel=1,
            )

    def protocol(self) -> dict[str, str]:
        return {"selection": f"test metrics are those of the weights with the best {self.metric}, after val/best_step"}
