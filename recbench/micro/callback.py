"""Measures what recording costs a step: PerfCallback, beside MLFlowLogger with DeviceStatsMonitor.

The cost is the time of a step of a tiny model with the recorder, less that without. Nothing hides it, as
such a step is bound by the host. Rounds alternate, and the median over rounds is reported.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import MLFlowLogger
from torch import Tensor

from recbench.monitor.callback import PerfCallback

_WARMUP_STEPS = 20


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


def mean_step_us(device: str, steps: int, **settings: Any) -> float:
    module = TinyModule()
    quiet: dict[str, Any] = {
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, **quiet, **({"logger": False} | settings))
    batches = torch.randn(_WARMUP_STEPS + steps + 1, 4, 8, device=device)
    trainer.fit(module, (batch for batch in batches.unbind()))
    return (module.starts[-1] - module.starts[_WARMUP_STEPS]) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        uri = os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        recorders: dict[str, Callable[[], float]] = {
            "nothing": lambda: mean_step_us(args.device, args.steps),
            "PerfCallback": lambda: mean_step_us(args.device, args.steps, callbacks=[PerfCallback()]),
            "MLFlowLogger + DeviceStatsMonitor": lambda: mean_step_us(
                args.device,
                max(args.steps // 50, 1),  # It is far slower.
                logger=MLFlowLogger(tracking_uri=uri, artifact_location=folder),
                callbacks=[DeviceStatsMonitor(cpu_stats=True)],
                log_every_n_steps=1,
            ),
        }
        rounds = [{name: measure() for name, measure in recorders.items()} for _ in range(args.rounds)]

    print(f"A step on {args.device} takes {median(times['nothing'] for times in rounds):,.0f} µs. Recording it adds:")
    for name in list(recorders)[1:]:
        costs = [times[name] - times["nothing"] for times in rounds]
        print(f"{name:36}{median(costs):10,.0f} µs  (rounds: {min(costs):,.0f} to {max(costs):,.0f})")


if __name__ == "__main__":
    main()
