"""Learning rates over time: the warm-up and decay setting, torch's schedulers, and the tables' rate beside them.

Lightning steps no scheduler under manual optimization, which the pipelines need, so `LearningRates` does.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, get_args

from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import _configure_optimizers, _MockOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from recbench.embeddings import Tables
from recbench.errors import UsageError, require_at_least, suggest
from recbench.monitor.wrapping import wrapping
from recbench.records import report

Decay = Literal["constant", "linear", "quadratic", "cosine", "inverse_sqrt"]

_DECAYS_TO_AN_END: dict[Decay, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "quadratic": lambda done: (1 - done) ** 2,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    """A warm-up and a decay of a learning rate, in optimizer steps.

    Args:
        warmup_steps: The rate rises in equal parts, and is whole in the last of these steps.
        decay: How it then falls.
        decay_start: The steps before it starts to. Leave it out for those of the warm-up.
        decay_steps: How many steps it falls for. Leave it out for the rest of the run.
        final_factor: The share of the rate that it falls to.
    """

    warmup_steps: int = 0
    decay: Decay = "constant"
    decay_start: int | None = None
    decay_steps: int | None = None
    final_factor: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(0, warmup_steps=self.warmup_steps, final_factor=self.final_factor)
        require_at_least(self.warmup_steps, decay_start=self.decay_start)
        require_at_least(1, decay_steps=self.decay_steps)
        if self.decay not in get_args(Decay):
            raise UsageError(f"A schedule's decay cannot be {self.decay!r}. {suggest(self.decay, get_args(Decay))}")
        if self.final_factor > 1:
            raise UsageError(f"final_factor is a share of the rate, so at most 1, not {self.final_factor}.")
        if self.decay == "constant" and (self.decay_start or self.decay_steps or self.final_factor):
            raise UsageError("decay_start, decay_steps and final_factor shape a decay. Set decay, or remove them.")
        if self.decay == "inverse_sqrt" and self.decay_steps:
            raise UsageError("An inverse_sqrt decay has no end. Remove decay_steps.")

    @property
    def lasts_the_run(self) -> bool:
        return self.decay in _DECAYS_TO_AN_END and not self.decay_steps

    def factor(self, step: int, total_steps: float) -> float:
        """For the step that has `step` others before it."""
        start = self.decay_start or self.warmup_steps
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.decay == "constant" or step <= start:
            return 1.0
        if self.decay == "inverse_sqrt":
            left = math.sqrt(max(start, 1) / step)
        else:
            length = self.decay_steps or max(1, total_steps - start)
            left = _DECAYS_TO_AN_END[self.decay](min(1, (step - start) / length))
        return self.final_factor + (1 - self.final_factor) * left


class LearningRates:
    """Those of one module."""

    def __init__(self, dense: Schedule | None, tables: Schedule | None) -> None:
        self.dense, self.tables = dense, tables
        self.build_scheduler: Callable[[Optimizer], LRSchedulerConfig] | None = None
        """From the command line's --lr_scheduler."""
        self._schedulers: Schedulers | None = None
        self._resumed: dict[str, Any] = {}
        self._start = 0, 0
        """The step and the epoch at which training on this data began."""

    def check(self, endless: bool) -> None:
        if self.dense and self.build_scheduler:
            raise UsageError("Both model.schedule and lr_scheduler would set the rate. Set one of them to null.")
        for setting, schedule in {"model.schedule": self.dense, "model.table_schedule": self.tables}.items():
            if schedule and schedule.lasts_the_run and endless:
                raise UsageError(f"The run has no end for {setting} to decay to. Set its decay_steps, or max_steps.")

    def configure(self, returned: Any) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
        """From what `configure_optimizers` has returned. Lightning's own way would drop the schedulers' monitors."""
        optimizers, schedulers, monitor = _configure_optimizers(_MockOptimizer() if returned is None else returned)
        if len(optimizers) != 1:
            raise UsageError("configure_optimizers must return one optimizer. Give it several parameter groups.")
        if schedulers and (self.dense or self.build_scheduler):
            setting = "model.schedule" if self.dense else "lr_scheduler"
            raise UsageError(f"configure_optimizers returns a scheduler of its own. Remove that, or {setting}.")
        if self.build_scheduler:
            return optimizers, [self.build_scheduler(optimizers[0])]
        return optimizers, [_config_of(each, monitor) for each in schedulers]

    def start(self, module: LightningModule, tables: Tables) -> None:
        """Once any checkpoint has been loaded."""
        self._trainer, self._tables = module.trainer, tables
        self._groups = module.trainer.optimizers[0].param_groups
        self._start = self._resumed.get("start", (0, 0))
        self._schedulers = Schedulers(module) if module.trainer.lr_scheduler_configs else None
        self._varies = bool(self.dense or self.tables or self._schedulers)
        for group in self._groups if self._varies else ():
            group.setdefault("initial_lr", group["lr"])  # As torch's schedulers do, and checkpoints keep it.
        if self._schedulers:
            self._schedulers.step_plateaus(self._resumed.get("pending"))
        self._resumed = {}
        self._follow_schedule()
        tables.set_learning_rate(tables.optimizer.lr)

    def before_batch(self) -> None:
        if not self._varies:
            return
        if self._schedulers:
            self._schedulers.step_plateaus()
        self._tables.set_learning_rate(table_lr := self._tables.optimizer.lr * self._table_factor())
        report(table_lr=table_lr, **({"dense_lr": self._groups[0]["lr"]} if self._groups else {}))

    def after_step(self, ends_epoch: bool) -> None:
        self._follow_schedule()
        if self._schedulers:
            self._schedulers.after_step(ends_epoch)

    def after_epoch(self) -> None:
        if self._schedulers:
            self._schedulers.step_plateaus()

    def after_training(self) -> None:
        if self._schedulers:
            self._schedulers.warn_of_unstepped()

    def close(self) -> None:
        """Also after a failure."""
        if self._schedulers:
            self._schedulers.watching.close()

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves the schedulers, but not the monitored values that they have yet to be stepped with."""
        return {"start": self._start, "pending": self._schedulers.pending() if self._schedulers else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state

    def _factor(self, schedule: Schedule) -> float:
        trainer, (step, epoch) = self._trainer, self._start
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        by_epochs = (trainer.max_epochs - epoch) * per_epoch if (trainer.max_epochs or 0) > 0 else math.inf  # type: ignore[operator]
        by_steps = trainer.max_steps - step if trainer.max_steps > 0 else math.inf
        return schedule.factor(trainer.global_step - step, min(by_epochs, by_steps))

    def _follow_schedule(self) -> None:
        if self.dense:
            factor = self._factor(self.dense)
            for group in self._groups:
                group["lr"] = group["initial_lr"] * factor

    def _table_factor(self) -> float:
        if schedule := self.tables or self.dense:
            return self._factor(schedule)
        # The cyclic schedulers start far below their peak, which is what the tables' rate stands for.
        group, scheduler = self._groups[0], self._trainer.lr_scheduler_configs[0].scheduler
        whole = getattr(scheduler, "max_lrs", [group.get("max_lr", group["initial_lr"])])[0]
        return max(0.0, float(group["lr"] / whole)) if whole else 1.0


class Schedulers:
    """Steps the Trainer's schedulers when Lightning would, unless the program turns out to step them itself."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._trainer, self._configs = module, module.trainer, module.trainer.lr_scheduler_configs
        self._knows_any = is_overridden("lr_scheduler_step", module, LightningModule)
        self._due: list[int] = []
        """The schedulers that wait for their monitor, which a validation may be about to give."""
        self._stepping = self._by_hand = False
        self._undo: Callable[[], None] | None = None
        self.watching = ExitStack()
        for kind in {type(config.scheduler) for config in self._configs if hasattr(config.scheduler, "step")}:
            self.watching.enter_context(wrapping(kind, "step", self._watch))  # On an instance, it would be saved.

    def after_step(self, ends_epoch: bool) -> None:
        for number, config in enumerate(self._configs):
            count = self._trainer.global_step if config.interval == "step" else self._trainer.current_epoch + 1
            if (config.interval == "step" or ends_epoch) and count % config.frequency == 0 and self._steps(config):
                self._due.append(number) if config.reduce_on_plateau else self._step(config, None)

    def step_plateaus(self, resumed: dict[int, float] | None = None) -> None:
        for number, config in enumerate(self._configs):
            if resumed and number in resumed and config.reduce_on_plateau:
                self._step(config, resumed[number])
        due, self._due = self._due, []
        for config in (self._configs[number] for number in due):
            metrics = self._trainer.callback_metrics
            if config.monitor in metrics:
                self._step(config, metrics[config.monitor])
                continue
            problem = f"{type(config.scheduler).__name__} monitors {config.monitor}, which has not been logged."
            if config.strict:
                raise UsageError(f"{problem} {suggest(str(config.monitor), metrics) if metrics else ''}".strip())
            warnings.warn(problem, stacklevel=1)

    def pending(self) -> dict[int, float]:
        progress, metrics = self._trainer.fit_loop.epoch_loop.batch_progress.current, self._trainer.callback_metrics
        before_validation = progress.completed < progress.ready  # The epoch's monitor is still the last one's.
        return {
            number: float(metrics[config.monitor])
            for number, config in enumerate(self._configs)
            if number in self._due and config.monitor in metrics
            if config.interval == "step" or not before_validation
        }

    def warn_of_unstepped(self) -> None:
        for config in self._configs:
            if not (self._by_hand or self._steps(config)):
                advice = "Give it a monitor" if config.reduce_on_plateau else "Override lr_scheduler_step for it"
                warnings.warn(f"{type(config.scheduler).__name__} was never stepped. {advice}.", stacklevel=1)

    def _steps(self, config: LRSchedulerConfig) -> bool:
        known = self._knows_any or isinstance(config.scheduler, LRScheduler)
        return known and not self._by_hand and bool(config.monitor or not config.reduce_on_plateau)

    def _step(self, config: LRSchedulerConfig, metric: Any) -> None:
        self._undo, self._stepping = self._undo or self._way_back(), True
        self._module.lr_scheduler_step(config.scheduler, metric)
        self._stepping = False

    def _watch(self, step: Callable[..., Any], scheduler: object, *args: Any, **kwargs: Any) -> Any:
        if not (self._stepping or self._by_hand) and any(scheduler is each.scheduler for each in self._configs):
            self._by_hand, self._due = True, []
            if self._undo:
                self._undo()
        return step(scheduler, *args, **kwargs)

    def _way_back(self) -> Callable[[], None]:
        """To the schedulers and the rates as they are now."""
        groups, steps = self._trainer.optimizers[0].param_groups, self._trainer.global_step
        settings = [deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
        states = [deepcopy(config.scheduler.state_dict()) for config in self._configs]

        def undo() -> None:
            for config, state in zip(self._configs, states, strict=True):
                config.scheduler.load_state_dict(state)
            for group, saved in zip(groups, settings, strict=True):
                group.update(saved)
            if missed := self._trainer.global_step - steps:
                warnings.warn(
                    f"This program steps its scheduler itself, but later than its interval says, so {missed} step(s) "
                    "were trained at the interval's rates. Override lr_scheduler_step to do nothing.",
                    stacklevel=1,
                )

        return undo


def _config_of(given: Any, monitor: str | None) -> LRSchedulerConfig:
    settings: dict[str, Any] = given if isinstance(given, dict) else {"scheduler": given}
    on_plateau = isinstance(settings.get("scheduler"), ReduceLROnPlateau)
    settings = {"monitor": monitor, "reduce_on_plateau": on_plateau} | settings
    config = LRSchedulerConfig(**settings)
    if config.interval not in ("step", "epoch"):
        raise UsageError(f"A scheduler's interval is step or epoch, not {config.interval!r}.")
    require_at_least(1, frequency=config.frequency)
    return config
