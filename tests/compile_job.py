"""Compiles kernels for GPUs that are not there, and fails if one would not fit. The interpreter hides both.

python tests/compile_job.py PART... [--sm 80 86 89 90 100 120]

It prints the kernels' names, and on stderr what each takes. The part `all` is the whole sweep, which for all those
GPUs takes about half an hour.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
from launches import TOKENS, ProductsOnTheHost, add_block, attend, attend_rows, embed, ragged_mask, random, train
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit
from unwritten import stores_of_unwritten_bytes

from recbench.kernels import FusedOps, TritonAttention, triton_attention
from recbench.kernels.devices import has_fp8
from recbench.kernels.layer.fp8 import Role, Scales
from recbench.kernels.layer.fused import MAX_WIDTH
from recbench.kernels.layer.products import Fp8Products, Operand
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

SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most that a block may have, by compute capability."""
TENSOR_MEMORY_COLUMNS = 512
MOST_SPILLED_BYTES = {"attention_pass": 512}
"""A ring's block spills so much once, as it adds its tile to the total. Badly loaded tiles spill far more."""
HEAD_DIMS, DTYPES = (16, 32, 64, 128, 256), (torch.bfloat16, torch.float32)


class PretendedGpu:
    """Tensors stay on the CPU, but say that they are on a GPU of capability `sm`. A launch only compiles its kernel."""

    def __init__(self):
        self.sm, self.seen, self.misfits = None, set(), []
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: self.sm,
                get_current_stream=int,
                get_current_target=lambda: GPUTarget("cuda", self.sm, 32),
            )
        )
        jit.KernelInterface.__getitem__ = lambda kernel, grid: partial(self.compile, kernel, grid)
        torch.cuda.get_device_capability = lambda _: divmod(self.sm, 10)
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(
            multi_processor_count=100, shared_memory_per_block_optin=1024 * SHARED_KIB[self.sm]
        )
        torch.Tensor.device = property(lambda _: torch.device("cuda", self.sm))
        torch.Tensor.is_cuda = True
        torch.Tensor.cuda = lambda tensor, _=None: tensor
        for name in ("arange", "empty", "full", "randint", "tensor", "zeros"):
            setattr(torch, name, on_the_cpu(getattr(torch, name)))
        torch.Tensor.to = on_the_cpu(torch.Tensor.to)

    def compile(self, kernel, grid, *args, **options):
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        if compiled.hash in self.seen:
            return
        self.seen.add(compiled.hash)
        shared, columns = compiled.metadata.shared / 1024, compiled.metadata.tmem_size or 0
        registers, spilled = registers_and_stack(compiled)
        line = (
            f"sm_{self.sm} {compiled.name}: {shared:.1f} KiB shared, {columns} columns of tensor memory, "
            f"{registers} registers, {spilled} bytes spilled; "
            + " ".join(f"{name}={value}" for name, value in options.items() if name.isupper())
        )
        print(compiled.name)
        print(line, file=sys.stderr)
        most_spilled = MOST_SPILLED_BYTES.get(compiled.name, spilled)
        if shared > SHARED_KIB[self.sm] or columns > TENSOR_MEMORY_COLUMNS or spilled > most_spilled:
            self.misfits.append(line)
        if compiled.name == "convert" and (
            stores := stores_of_unwritten_bytes(dump(compiled, knobs.nvidia.nvdisasm, "-c"))
        ):
            self.misfits.append(f"{line}: {stores[0]} stores bytes that nothing has written")


def on_the_cpu(function):
    def call(*args, device=None, pin_memory=None, **options):
        return function(*("cpu" if isinstance(each, torch.device) else each for each in args), **options)

    return call


def dump(compiled, tool, option):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([tool.path, option, cubin.name], text=True)


def registers_and_stack(compiled):
    usage = dump(compiled, knobs.nvidia.cuobjdump, "-res-usage")
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def attention():
    for head_dim in (64, 128, 256):
        attend(TritonAttention(), head_dim)
    attend(TritonAttention(), 256, spare=1)


def tightest():
    """The portable attention's two kinds of pass at the widest head, in the form that needs the most registers."""
    x, mask = random(TOKENS, 2, 256).detach(), ragged_mask()
    for second in (None, x):
        triton_attention.run_pass((x, second), (x, x), mask, 1.0, 1.0, True, (2, 0, 1), x.float())


def tiles():
    for head_dim, dtype in itertools.product(HEAD_DIMS, DTYPES):
        attend(TritonAttention(portable=True), head_dim, dtype, rules={})
        add_block(TritonAttention(portable=True), head_dim, dtype)


def rows():
    for head_dim, dtype in itertools.product(HEAD_DIMS, DTYPES):
        attend_rows(head_dim, dtype)


def no_attention(q, k, v, *_):
    return q + k + v


def dlrmv4():
    """All its kernels but those of the full attention and the tables, in FP8."""
    train(TritonAttention(), 128, width=512, heads=4, scored=True, meta=True, fp8=True)
    embed(512)


def casts():
    """Each way in which `convert` makes an FP8 operand and its transposed copy."""
    x = random(TOKENS, 512).detach()
    products = Fp8Products(FusedOps.launch, x.dtype, x.device, Scales(True))
    products.operand(Role.W1, Operand(x.float()))
    gradient = products.operand(Role.D_OUT, Operand(x))
    products.transpose(gradient)
    for before_silu in (None, x):
        products.convert(x, gradient, before_silu)


def layer():
    variants = [{"dtype": dtype, "selective": True} for dtype in DTYPES]
    variants += [{"fp8": True}] * has_fp8(torch.empty(0).device)
    for (width, heads), variant, meta in itertools.product(
        [(1024, 4), (MAX_WIDTH, 1), (256, MAX_WIDTH // 256)], variants, (False, True)
    ):
        train(no_attention, 256, width, heads, meta=meta, **variant)
    for width, dtype in itertools.product((72, MAX_WIDTH), DTYPES):
        embed(width, dtype)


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


def main():
    parts = {part.__name__: [part] for part in (attention, tightest, tiles, rows, dlrmv4, casts, layer, tables)}
    parts["all"] = [tiles, rows, layer, tables]
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--sm", type=int, nargs="+", choices=list(SHARED_KIB), default=[90])
    arguments, gpu = parser.parse_args(), PretendedGpu()
    with ProductsOnTheHost():
        for gpu.sm, name in itertools.product(arguments.sm, arguments.parts):
            for part in parts[name]:
                part()
    if gpu.misfits:
        sys.exit("\n".join(["These do not fit:", *gpu.misfits]))


if __name__ == "__main__":
    main()
