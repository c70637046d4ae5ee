"""Compiles the kernels of `tables` or `attention` for an H100, which needs no GPU, and prints their names. The
interpreter hides what the compiler would refuse."""

import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from recbench.kernels import JaggedMask, PaddedMask
from recbench.kernels.tables import triton_kernels
from recbench.kernels.tables.arguments import (
    Bags,
    Cutoffs,
    FirstValues,
    Gradient,
    Layout,
    MapState,
    Rows,
    TableOffsets,
    UpdateRule,
)


def compile_only(kernel, grid):
    return lambda *args, **options: print(kernel.run(*args, grid=grid, warmup=True, **options).name)


def main():
    hopper = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: hopper)
    )
    jit.KernelInterface.__getitem__ = compile_only
    {"tables": tables, "attention": attention}[sys.argv[1]]()


def attention():
    from recbench.kernels.hopper import launch

    mask = JaggedMask(torch.tensor([0, 1]), torch.tensor([0]), [1])
    for head_dim in (64, 128, 256):
        x = torch.zeros(1, 4, head_dim, dtype=torch.bfloat16)
        launch.output(x, x, x, mask, 1.0, 1.0)
        launch.gradients(x, x, x, x, mask, 1.0, 1.0)
    launch.output(x, x, x, PaddedMask(mask.offsets, mask.targets, tokens=1, longest=1), 1.0, 1.0)


def tables():
    kernels, cpu = triton_kernels(), torch.device("cpu")
    ids, offsets = torch.arange(64), TableOffsets([64], torch.tensor([0, 64], dtype=torch.int32))
    distinct, state = kernels.deduplicate(ids, offsets), MapState.empty(1, 100, cpu)
    kernels.find(state, ids, distinct.sightings, offsets)
    rows, status, evicted, _ = kernels.assign(state, ids, distinct.sightings, offsets, Cutoffs(1, 1), torch.clone)
    layouts = [(128, torch.float32, "adam"), (12, torch.float16, "rowwise_adagrad"), (16, torch.float32, "adagrad")]
    for layout in map(Layout._make, layouts):
        home, weights = Rows.empty(layout, 100, cpu), torch.ones(64)
        kernels.initialize(home, rows, status, ids, offsets, FirstValues(ids, 0.1))
        kernels.exchange(home, rows, home, save=evicted, load=rows)
        rule = UpdateRule(layout.optimizer, 0.1, 1e-8, 1)
        kernels.update(home, rows, Gradient(kernels.gather(home, rows, distinct.inverse), distinct), rule)
        sums, bag_of = kernels.pool(home, rows, distinct.inverse, Bags(offsets.bounds, 1, weights))
        kernels.update(home, rows, Gradient(sums, distinct, bag_of, weights), rule, home)


if __name__ == "__main__":
    main()
