"""Measures what Lightning costs: a variant's step under it, beside a bare TorchRec loop.

Both train the same sharded model on the same batches, in one process and in alternate epochs. The bare loop is
TorchRec's stock pipeline with the plain optimizer, and records nothing. It runs a second time with the backward pass on
the calling thread, as ours has it, which leaves Lightning and the recording as the only difference.
"""

import argparse
import time
from itertools import islice
from statistics import median, quantiles
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist

from recbench.errors import UsageError
from recbench.records import recording_to
from recbench.runner.config import as_file
from recbench.runner.experiment import Resources, find, load
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resolve import GivenMachine, Options, resolve_one
from recbench.supervisor.session import StudySession
from recbench.tracking.spool import Spool
from recbench.training.cli import RecCLI

_STOCK_PIPELINES = {"base": TrainPipelineBase, "sparse_dist": TrainPipelineSparseDist}


class BareEpochs(Callback):
    """Times each of Lightning's epochs, and then two bare ones."""

    def __init__(self) -> None:
        self.rounds: list[list[float]] = []
        """Milliseconds a step: under Lightning, bare, and bare on one thread."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if module.pipeline_name not in _STOCK_PIPELINES:
            raise UsageError(f"TorchRec has no pipeline like {module.pipeline_name}. Choose another variant.")

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._started = _now(module.device)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        times = [(_now(module.device) - self._started) / trainer.num_training_batches]
        module._pipeline.pause()
        for threaded in (True, False):
            with recording_to(None), torch.autograd.set_multithreading_enabled(threaded):
                times.append(_bare_step_ms(trainer, module))
        module._pipeline.resume()
        self.rounds.append(times)


def _bare_step_ms(trainer: Trainer, module: Any) -> float:
    steps, device = int(trainer.num_training_batches), module.device
    pipeline = _STOCK_PIPELINES[module.pipeline_name](module.sharded, trainer.optimizers[0], device)
    batches, mixed = islice(module.train_loader, steps), trainer.precision == "bf16-mixed"
    for step in range(steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            pipeline.progress(batches)
        if step == 0:  # It has traced the model, which Lightning's pipeline does not in each epoch.
            started = _now(device)
    elapsed = _now(device) - started
    if module.pipeline_name != "base":
        pipeline.detach()
    return elapsed / max(steps - 1, 1)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", metavar="NAME|FILE")
    parser.add_argument("--variant", help="by default the first")
    parser.add_argument("--rounds", type=int, default=7, help="after one to warm up")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2.")
    fixed = {"max_epochs": args.rounds + 1, "devices": 1, "limit_val_batches": 0, "enable_progress_bar": False}
    overrides = {"trainer": fixed | {"callbacks": [{"class_path": f"{__name__}.BareEpochs"}]}}
    try:
        experiment = load(find(args.experiment))
        machine = GivenMachine(Resources(ranks=1, on_gpu=torch.cuda.is_available()))
        resolved = resolve_one(experiment, args.variant, Options(settings=args.set, fixed=overrides), machine)
        (variant,) = resolved.variants
        if variant.env != PythonEnv():
            raise UsageError(f"{variant.name} sets python or env, but this is one process. Choose another variant.")
        with as_file(variant.config) as file:
            trainer: Any = RecCLI(["fit", f"--config={file}"], StudySession(Spool(file.with_name("spool")))).trainer
    except UsageError as error:
        parser.error(str(error))

    rounds = next(each for each in trainer.callbacks if isinstance(each, BareEpochs)).rounds[1:]
    print(f"{experiment.name}, {variant.name}, {resolved.size} size, one rank; medians of {len(rounds)} rounds")
    print(f"{'lightning':20}{median(times[0] for times in rounds):8.2f} ms a step")
    for loop, name in enumerate(("bare", "bare-on-one-thread"), start=1):
        low, middle, high = quantiles([times[0] / times[loop] for times in rounds], method="inclusive")
        ratio = f"Lightning takes {middle:.3f}× that (quartiles {low:.3f} and {high:.3f})"
        print(f"{name:20}{median(times[loop] for times in rounds):8.2f} ms a step. {ratio}")


if __name__ == "__main__":
    main()
