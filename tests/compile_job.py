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
    Layout,
    MapState,
    Rows,
    Staged,
    StaticRows,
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
    ids, offsets = torch.arange(64), TableOffsets(torch.tensor([0, 64], dtype=torch.int32))
    state, clock = MapState.empty([100], cpu), torch.ones(4, dtype=torch.float64)
    kernels.locate(StaticRows(state.first_rows_on_device, ids, 1, state.overflow), ids, offsets)
    for counting, step in [(True, 1), (False, clock[0])]:
        wanted = kernels.deduplicate(ids, offsets, counting).sightings
        kernels.find(state, ids, wanted, offsets)
        rows, status, evicted, _ = kernels.assign(state, ids, wanted, offsets, Cutoffs(step, step), torch.clone)
    layouts = [(128, torch.float32, "adam"), (12, torch.float16, "rowwise_adagrad"), (16, torch.float32, "adagrad")]
    for layout in map(Layout._make, layouts):
        home, bags = Rows.empty(layout, 100, cpu), Bags(offsets.bounds, 1, torch.ones(64))
        kernels.initialize(home, rows, status, ids, offsets, FirstValues(ids, bags.weights))
        kernels.exchange(home, rows, home, save=evicted, load=rows)
        rule = UpdateRule(layout.optimizer, 0.1, 1e-8, 1)
        kernels.update(home, kernels.group(rows), kernels.gather(home, rows, torch.float32), rule, Staged(home, rows))
        groups = kernels.group(rows, kernels.number_bags(bags, 64), bags.weights)
        sums = kernels.pool(home, rows, bags, torch.bfloat16)
        kernels.update(home, groups, sums, rule._replace(on_device=clock[1:]))


if __name__ == "__main__":
    main()
