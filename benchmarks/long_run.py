"""Records a long run, shows whether the process grew, and times the upload to a new SQLite store.

Set MLFLOW_TRACKING_URI for a server instead, where the run goes to the experiment `long-run`.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing

import psutil

from recbench.records import RunRecord
from recbench.supervisor.session import StudySession
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool, StepWriter

EXPERIMENT = "long-run"
HOST_COLUMNS = (
    *("step_ms", "wall_ms", "cpu_ms", "data_ms", "gc_ms", "compiles", "compile_ms"),
    *("forward_ms", "backward_ms", "optimizer_ms", "rss_gib", "samples", "loss"),
)


def train(spool: Spool, steps: int) -> None:
    import torch
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.demos import BoringModel

    from recbench import PerfCallback

    def show_memory(trainer: Trainer, *_: object) -> None:
        if trainer.global_step % max(steps // 10, 1) == 0:
            memory = psutil.Process().memory_info()  # Without the libraries' pages, which the system may drop.
            print(f"Own memory after {trainer.global_step:,} steps: {(memory.rss - memory.shared) / 2**20:.2f} MiB")

    perf = PerfCallback(EXPERIMENT).with_session(StudySession(spool))  # So that all of the upload is left for the end.
    callbacks = [perf, LambdaCallback(on_train_batch_end=show_memory)]
    torch.set_num_threads(1)
    batch = torch.randn(2, 32)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        limit_val_batches=0,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(BoringModel(), (batch for _ in range(steps)))


def make_up(spool: Spool, steps: int, columns: int) -> None:
    names = [*HOST_COLUMNS, *(f"reported{number}" for number in range(columns))][:columns]
    spool.write_record(RunRecord(EXPERIMENT, None, started := time.time()))
    draw = random.Random(0).random
    with closing(StepWriter(spool.steps_file(0))) as writer:
        for step in range(steps):
            index = {"rank": 0, "step": step, "warmup": step < 5, "end_time": started + step / 1e6}
            writer.write(index | {name: 1 + draw() for name in names})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--without-training", action="store_true", help="make the rows up")
    parser.add_argument("--columns", type=int, default=len(HOST_COLUMNS), help="of rows that are made up")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        spool = Spool.new(tracking_uri())
        with spool.create():
            spool.address_to(tracking_uri())
            if args.without_training:
                make_up(spool, args.steps, args.columns)
            else:
                train(spool, args.steps)
            spool.end("FINISHED")
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "recbench", "sync"], check=True)
        seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = used.ru_utime + used.ru_stime
    print(f"`recbench sync` of {args.steps:,} steps: {seconds:.1f} s, imports included, and {cpu:.1f} s of its own CPU")


if __name__ == "__main__":
    main()
