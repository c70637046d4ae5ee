"""Run by each of two or four NCCL ranks on one GPU, for test_nccl.py, which reads what they save."""

import os
import sys
from pathlib import Path

import parallel_jobs
import rank_jobs
import tiny
import torch
from helpers import fit
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from rank_jobs import SameStart, make_module, outcome, shared_data

TRAINING = {"max_epochs": 1, "val_check_interval": 4}
SAVED = ("row_wise", "data_parallel", "dynamic_cached")


def cases(kind, ranks):
    """Every layout under every pipeline on two ranks, and under its fullest on four."""
    first = 0 if ranks == 2 else -1
    return [(kind, layout, name) for layout, (_, names) in rank_jobs.LAYOUTS.items() for name in names[first:]]


def is_saved(case):
    return case[1] in SAVED and case[2] == rank_jobs.LAYOUTS[case[1]][1][-1]


def over_nccl(**settings):
    return {"device": "cuda", "strategy": SameStart("nccl", ranks_per_gpu=int(os.environ["WORLD_SIZE"]), **settings)}


def train(case, **settings):
    module = make_module(*case)
    return outcome(module, *fit(module, shared_data(case[0], part_count=4), **TRAINING, **settings))


def train_and_save(case, folder, **settings):
    savers = [ModelCheckpoint(folder / "-".join(case), "{step}", every_n_train_steps=3, save_top_k=-1)] * is_saved(case)
    return train(case, callbacks=savers, enable_checkpointing=bool(savers), **settings)


def resume(case, folder=Path(), **settings):
    return train(case, ckpt_path=folder / "-".join(case) / "step=3.ckpt", **settings)["losses"]


def tables(kind):
    found = {}
    for case in cases(kind, int(os.environ["WORLD_SIZE"])):
        found[case] = train_and_save(case, Path(), **over_nccl())
        if is_saved(case):
            found[case] |= {"resumed": resume(case, **over_nccl()), "moved": resume(case, Path("one"), **over_nccl())}
    for layout in rank_jobs.IN_16_BITS:
        found["16 bits", layout] = train((kind, layout, "base"), **over_nccl(transit=rank_jobs.BF16))
    found["odd"] = {"losses": rank_jobs.odd_losses(kind, 1, part_count=4, **over_nccl())}
    return found | {"backend": torch.distributed.get_backend()}


def parallel():
    ranks = int(os.environ["WORLD_SIZE"])
    settings = parallel_jobs.ON_TWO if ranks == 2 else parallel_jobs.ON_FOUR
    return {
        case: parallel_jobs.train(ranks, parallelism | {"process_group_backend": "nccl"}, own, "cuda", max_epochs=1)
        for case, (parallelism, own) in settings.items()
    }


class LongForward(Callback):
    """Keeps the GPU in each forward pass for half a second, and notes whether the host gets to backward meanwhile."""

    def on_train_start(self, trainer, module):
        self.host_was_ahead = []
        module.recommender.model.register_forward_hook(self.prolong)

    def prolong(self, *_):
        torch.cuda._sleep(10**9)
        self.forward_done = torch.cuda.current_stream().record_event()

    def on_before_backward(self, trainer, module, loss):
        self.host_was_ahead.append(not self.forward_done.query())


def ids_ahead():
    """Under prefetch, the host waits for the next batch's ids before it launches the backward pass."""
    module, watcher = make_module("ranking", "dynamic", "prefetch"), LongForward()
    fit(module, tiny.data("ranking", batches=8, eval_batches=0), callbacks=[watcher], **over_nccl())
    return watcher.host_was_ahead


if __name__ == "__main__":
    job, *arguments = sys.argv[1].split("-")
    torch.save(globals()[job](*arguments), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")
