"""Measures what recording costs a step: PerfCallback, beside MLFlowLogger with DeviceStatsMonitor.

The cost is the mean step of a tiny model with the recorder, less that without. Nothing hides it, as such
a step is bound by the host. Short rounds alternate, so that drift in the machine's speed cancels out.
The callback's hooks are also timed alone, back to back, which leaves out Lightning's dispatch and cold caches.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import MLFlowLogger
from torch import Tensor

from recbench.micro.timer import alternate
from recbench.monitor.callback import PerfCallback
from recbench.supervisor.session import StudySession
from recbench.tracking.location import turn_telemetry_off
from recbench.tracking.spool import Spool

_WARMUP_STEPS = 10
_QUIET: dict[str, Any] = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}


class TinyModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.starts: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        self.starts.append(time.perf_counter())
        return self.layer(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class HooksAlone(Callback):
    """Once training has started, calls all that a step calls of PerfCallback, over and over."""

    def __init__(self, perf: PerfCallback, steps: int) -> None:
        self.perf, self.steps = perf, steps
        self.mean_us = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if index != _WARMUP_STEPS:
            return
        perf, optimizer = self.perf, trainer.optimizers[0]
        assert perf._hooks is not None
        started = time.perf_counter()
        for _ in range(self.steps):
            perf._hooks.before_fetch()
            perf._hooks.after_fetch()
            perf.on_train_batch_start(trainer, module, batch, index)
            perf.on_before_backward(trainer, module, outputs["loss"])
            perf.on_after_backward(trainer, module)
            perf.on_before_optimizer_step(trainer, module, optimizer)
            perf._hooks.after_optimizer(optimizer)
            perf.on_train_batch_end(trainer, module, outputs, batch, index)
        self.mean_us = (time.perf_counter() - started) / self.steps * 1e6


def mean_step_us(device: str, steps: int, callbacks: list[Callback], logger: MLFlowLogger | bool = False) -> float:
    module = TinyModule()
    trainer = Trainer(
        accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, logger=logger, log_every_n_steps=1, **_QUIET
    )
    batches = torch.randn(_WARMUP_STEPS + steps + 1, 4, 8, device=device)
    trainer.fit(module, (batch for batch in batches.unbind()))
    return (module.starts[-1] - module.starts[_WARMUP_STEPS]) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    turn_telemetry_off()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        uri = f"sqlite:///{folder}/mlflow.db"
        logger = MLFlowLogger(tracking_uri=uri, artifact_location=folder)

        def perf_callback() -> PerfCallback:
            # The upload is another process's work, and would take minutes.
            return PerfCallback().with_session(StudySession(Spool.new(uri)))

        recorders: dict[str, Callable[[], float]] = {
            "nothing": lambda: mean_step_us(args.device, 100, []),
            "an empty callback": lambda: mean_step_us(args.device, 100, [Callback()]),
            "PerfCallback": lambda: mean_step_us(args.device, 100, [perf_callback()]),
        }
        times = alternate(recorders, args.rounds)
        nothing = times.pop("nothing")
        costs = {name: [us - bare for us, bare in zip(each, nothing, strict=True)] for name, each in times.items()}
        bare = median(nothing)
        alone = [HooksAlone(perf_callback(), 2000) for _ in range(5)]
        for hooks in alone:
            mean_step_us(args.device, 1, [hooks.perf, hooks])
        costs["PerfCallback's hooks alone"] = [hooks.mean_us for hooks in alone]
        # Last and briefly: it is so slow that drift does not matter, and its disk writes would disturb the others.
        costs["MLFlowLogger + DeviceStatsMonitor"] = [
            mean_step_us(args.device, 10, [DeviceStatsMonitor(cpu_stats=True)], logger) - bare for _ in range(5)
        ]

    print(f"A step on {args.device} takes {bare:,.0f} µs. What each recorder adds, as the median of the rounds:")
    for name, added in costs.items():
        low, middle, high = quantiles(added)
        print(f"{name:36}{middle:10,.0f} µs  (quartiles {low:,.0f} and {high:,.0f})")


if __name__ == "__main__":
    main()
