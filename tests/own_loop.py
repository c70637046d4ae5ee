"""A user's own training loop, alone or on several ranks. It mostly sleeps, which no other process can slow down."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from recbench import Recorder


def train(args, rank):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if args.group == "before":
        dist.init_process_group("gloo")
    with (
        nullcontext()
        if args.mishap == "unrecorded"
        else Recorder("mine", "own", warmup_steps=2, params={"own": 1}) as recorder
    ):
        if args.group == "within":
            dist.init_process_group("gloo")
        if dist.is_initialized():
            model = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(args.steps):
            if step == 3 and rank == args.rank:
                meet_with(args.mishap)
            time.sleep(args.ms / 1000)
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            if recorder and args.mishap != "stepless":
                recorder.step(samples=2, own_rank=rank)
    if args.mishap == "twice":
        with Recorder():
            pass


def main(rank, args):
    train(args, rank)
    if dist.is_initialized():  # Not while DDP lives: if that holds the last reference, gloo can deadlock on the GIL.
        dist.destroy_process_group()


def meet_with(mishap):
    if mishap == "raises":
        raise RuntimeError("planted")
    if mishap in ("SIGTERM", "SIGKILL"):
        os.kill(os.getpid(), signal.Signals[mishap])
    if mishap == "hangs":
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        Path("hanging").touch()
        time.sleep(1000)  # The hang.
    if mishap == "lingers":
        time.sleep(3)


def spawned(rank, args):
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=args.spawn)
    main(rank, args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, default in {"steps": 12, "ms": 0.0, "rank": 0, "spawn": 0, "mishap": "", "group": ""}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args, _ = parser.parse_known_args()
    print(json.dumps(sys.argv[1:]))
    if args.spawn:
        torch.multiprocessing.start_processes(spawned, (args,), args.spawn, start_method="fork")
    else:
        main(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID", 0)), args)
