"""A user's project with planted mistakes, under Lightning or in a plain loop. It knows only the callback or Recorder.

As a script under torchrun, it runs the cases for two ranks that are named, or all of them.
"""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from helpers import child_environment, make_trainer, spool_of, spooling_callback, spooling_recorder
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from recbench.tracking.location import tracking_uri
from recbench.tracking.mlflow_run import RunWriter
from recbench.tracking.spool import Spool
from recbench.tracking.store import MlflowStore
from recbench.training import faults

# A busy machine holds one rank back by several milliseconds a step, which must stay far from a tenth of the step.
RANK_STEP_SECONDS, LATE_SECONDS = 0.18, 0.12


class Net(LightningModule):
    """On a CPU it mostly sleeps, which no other process can slow down."""

    def __init__(self, width, seconds):
        super().__init__()
        self.layers, self.seconds = nn.Sequential(*(nn.Linear(width, width) for _ in range(6))), seconds

    def training_step(self, batch):
        time.sleep(self.seconds)
        return self.layers(batch).square().mean()

    def forward(self, batch):
        return self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Batches(Dataset):
    def __init__(self, batch, count, seconds):
        self.batch, self.count, self.seconds = batch, count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return self.batch


class Straggler(Callback):
    def __init__(self, in_backward):
        self.in_backward = in_backward

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == 1 and self.in_backward:
            loss.register_hook(lambda _: time.sleep(LATE_SECONDS))

    def on_train_start(self, trainer, module):
        if trainer.global_rank == 1 and not self.in_backward:
            module.seconds += LATE_SECONDS


class MeanLoss(Callback):
    """A blocking collective, for a log. It is where the ranks then meet first."""

    def on_before_backward(self, trainer, module, loss):
        dist.all_reduce(loss.detach().clone())


class LargeAllReduce(Callback):
    def __init__(self, hidden_by=0.0):
        self.payload, self.hidden_by = torch.zeros(2**23), hidden_by

    def on_after_backward(self, trainer, module):
        work = dist.all_reduce(self.payload, async_op=True)
        time.sleep(self.hidden_by)
        work.wait()


def train_plainly(recorder, net, loader, callbacks, device, precision=None, **_):
    """The mistakes are callbacks, so it calls them where Lightning would."""
    trainer = SimpleNamespace(global_step=0, global_rank=dist.get_rank() if dist.is_initialized() else 0)

    def call(hook, *args):
        for callback in callbacks:
            getattr(callback, hook)(trainer, net, *args)

    net.to(device)
    model, optimizer = DistributedDataParallel(net) if dist.is_initialized() else net, net.configure_optimizers()
    call("on_train_start")
    with recorder:
        for trainer.global_step, batch in enumerate(loader):
            call("on_train_batch_start", batch, trainer.global_step)
            with torch.autocast(device, torch.bfloat16, enabled=bool(precision)):
                loss = model(batch.to(device))
            optimizer.zero_grad()
            call("on_before_backward", loss)
            loss.backward()
            call("on_after_backward")
            optimizer.step()
            recorder.step(samples=len(batch), loss=loss)


def train(
    name,
    *callbacks,
    loop="lightning",
    device="cpu",
    steps=45,
    samples=0,
    loader_seconds=0.0,
    seconds=0.02,
    profile_steps=5,
    **settings,
):
    """Leaves the run `planted/NAME` in the store."""
    torch.manual_seed(0)
    large = device == "cuda" and "strategy" not in settings
    width, samples = (2048, samples or 8192) if large else (32, 8)
    batches = Batches(torch.randn(samples, width, device=device if large else "cpu"), steps, loader_seconds)
    spools = [Spool.new(tracking_uri())]
    if dist.is_initialized():
        dist.broadcast_object_list(spools)
    net, loader = Net(width, 0 if large else seconds), DataLoader(batches, batch_size=None)
    naming = {"experiment": "planted", "run_name": name, "profile_steps": profile_steps}
    if loop == "plain":
        perf = spooling_recorder(spools[0], device=device, **naming)
        train_plainly(perf, net, loader, callbacks, device, **settings)
        if dist.is_initialized():
            dist.barrier()
    else:
        perf = spooling_callback(spools[0], **naming)
        make_trainer(device, callbacks=[perf, *callbacks], use_distributed_sampler=False, **settings).fit(net, loader)
    if not dist.is_initialized() or dist.get_rank() == 0:
        spool_of(perf).end("FINISHED")
        RunWriter(MlflowStore(tracking_uri()), spool_of(perf)).finish()


def on_one_rank(name, device="cpu", loop="lightning"):
    untraced = {"steps": 30, "profile_steps": 0}
    callbacks, settings = {
        "healthy": ([], {}),
        "again": ([], {}),
        "kernel": ([faults.SortedGradients(1 if device == "cuda" else 40)], {}),
        # Slower by more than the compiling, so that there is time left to blame on kernels.
        "compiling": ([faults.CompiledWindow(every=4)], {"seconds": 0.04}),
        "data_wait": ([], untraced | {"loader_seconds": 0.04}),
        "gc": ([faults.CollectByHand(every=10)], untraced),
        "recompile": ([faults.CompiledWindow(every=10)], untraced | {"samples": 8}),  # Or a GPU's queue would hide it.
        "memory_growth": ([faults.KeptOutputs(mib=16)], untraced),
    }[name]
    torch.compiler.reset()
    train(name, *callbacks, loop=loop, device=device, **settings)


def on_two_ranks(device, loop, backend, names):
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(backend)
    cases = {
        "healthy-ranks": ([], {}),
        "slow-forward": ([Straggler(in_backward=False)], {}),
        "slow-backward": ([Straggler(in_backward=True)], {}),
        "slow-backward-untraced": ([Straggler(in_backward=True)], {"profile_steps": 0}),
        "slow-loader": ([], {"loader_seconds": LATE_SECONDS * dist.get_rank()}),
        "exposed": ([LargeAllReduce()], {"seconds": 0.06}),
    }
    if backend == "nccl":
        cases["slow-before-a-metric"] = [Straggler(in_backward=False), MeanLoss()], {"profile_steps": 0}
    if device == "cpu":
        cases["hidden"] = [LargeAllReduce(hidden_by=0.3)], {"steps": 14, "seconds": 0.06}
    for name in names or cases:
        callbacks, settings = cases[name]
        strategy = DDPStrategy(process_group_backend=backend, parallel_devices=[torch.device(device, 0)] * 2)
        strategy.determine_ddp_device_ids = lambda: None
        settings = {"steps": 30, "seconds": RANK_STEP_SECONDS, "strategy": strategy, "devices": "auto"} | settings
        train(name, *callbacks, loop=loop, device=device, **settings)


def launch_two_ranks(device, *names, loop="lightning", backend="gloo"):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, __file__, device, loop, backend, *names]
    subprocess.run(command, env=child_environment(), check=True)


if __name__ == "__main__":
    on_two_ranks(*sys.argv[1:4], sys.argv[4:])
