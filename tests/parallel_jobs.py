"""Run by each of two or four ranks for test_parallel.py, which reads what they save."""

import itertools
import os
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import rank_jobs
import tiny
import torch
import torch.distributed as dist
from helpers import fit, spooled_rows, spooling_callback
from layers import errors, make_inputs, make_layer, one_pass
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from test_attention import MASKS, make_mask, results
from test_blocks import softmax_attention

from recbench.data import Distribution, SequenceBatch, SyntheticListening
from recbench.embeddings import Table, TableOptimizer
from recbench.kernels import BucketedAttention, FusedOps, PlainOps, ReferenceAttention
from recbench.kernels.blocks import FlashSoftmaxBlocks, PlainHSTUBlocks, PlainSoftmaxBlocks, TritonHSTUBlocks
from recbench.parallel.config import ContextParallel, TensorParallel, splits_of
from recbench.parallel.dense import HEAD_SPLITS, HeadSplit, split_heads
from recbench.parallel.mesh import Mesh
from recbench.parallel.ring import RingAttention
from recbench.training import DenseOptimizer, ShardedStrategy

TENSOR, SEQUENCE = ({"tensor_parallel": TensorParallel(2, sequence)} for sequence in (False, True))
BALANCE = {"balance": True}
NO_SAVINGS = {"candidates_only": False, "distinct_inputs": False}


def context(size, forward=None, backward=None):
    return {"context_parallel": ContextParallel(size, forward, backward)}


# The strategy's settings, and the module's.
ON_TWO = {
    **{f"balance-{name}": ({}, BALANCE | {"pipeline": name}) for name in ("base", "sparse_dist", "prefetch")},
    "tensor": (TENSOR, {}),
    "sequence": (SEQUENCE, {}),
    "tensor-balance": (TENSOR, BALANCE | {"pipeline": "prefetch"}),
    "sequence-balance": (SEQUENCE, BALANCE | {"pipeline": "sparse_dist"}),
    "context-1x2": (context(2), {}),
    "sequence-selective": (SEQUENCE, {"recompute": "selective"}),
    "tensor-layer": (TENSOR, {"recompute": "layer"}),
    "context-selective": (context(2), {"recompute": "selective"}),
    "context-layer": (context(2), {"recompute": "layer"}),
    "context-2x1-balance": (context(2, "2x1"), BALANCE | {"pipeline": "prefetch"}),
    "sequence-no-savings": (SEQUENCE, NO_SAVINGS),
}
# A group of all ranks has the same longest sequence as one rank has, and so needs no divisor.
DLRMV4 = {
    "balance": ({}, BALANCE | {"pipeline": "sparse_dist"}, 20),
    "tensor": (TENSOR, {"recompute": "selective"}, None),
    "sequence": (SEQUENCE, BALANCE | {"recompute": "layer"}, None),
    "context": (context(2), {}, None),
}
ON_FOUR = {
    **{f"context-{a}x{b}": (context(4, f"{a}x{b}"), {}) for a, b in splits_of(4)},
    "context-mixed": (context(4, "2x2", "4x1"), {"pipeline": "sparse_dist"}),
    "balance": ({}, BALANCE),
    "data-tensor-balance": (TENSOR, BALANCE | {"pipeline": "prefetch"}),
    "data-context-balance": (context(2), BALANCE),
    "context-tensor": (context(2) | TENSOR, {}),
    "context-sequence": (context(2, "2x1") | SEQUENCE, BALANCE),
}
UNEVEN = ["balance-base", "tensor", "sequence-balance", "context-1x2"]
RING_LENGTHS = [1, 0, 131, 2, 5, 0, 64, 1]


class FirstGradients(Callback):
    values = None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.values is None:
            own = {name: weight.grad.clone() for name, weight in module.recommender.model.named_parameters()}
            whole = trainer.strategy.split_weights.reshape_weights(own, HeadSplit.unshard)
            self.values = {name: gradient.cpu() for name, gradient in whole.items()}


class ProductRows(Callback):
    """The rows that the first layer's products had in each step, and those whose kernels a GPU would have loaded."""

    def on_train_start(self, trainer, module):
        layer, self.seen = module.recommender.model.encoder.layers[0], []
        (self.expected,) = (rows for part, rows in module.product_rows().items() if layer.uvqk in part.modules())
        layer.register_forward_pre_hook(lambda _, inputs: self.seen.append(len(inputs[0])))


def train(ranks=1, parallelism=None, settings=None, device="cpu", odd=False, rule="sgd", callbacks=(), **trainer):
    """Ranking, with a dynamic table behind a cache. Plain SGD, since an adaptive rule would hide a wrong scale."""
    optimizers = {"optimizer": DenseOptimizer(rule, 0.1 if rule == "sgd" else 0.01)}
    optimizers |= {"table_optimizer": TableOptimizer("sgd", 0.5)} | (settings or {})
    module = tiny.module("ranking", table=rank_jobs.LAYOUTS["dynamic_cached"][0], dropout=0, **optimizers)
    module.network = replace(module.network, target_group=2, window=9)
    sharing = {"ranks_per_gpu": ranks} if device == "cuda" else {}
    module.tables["action"] = Table(16, sharding="data_parallel")
    module.tables["user"] = Table(8, placement="host") if sharing else Table(8, sharding="table_wise")

    first, perf = FirstGradients(), spooling_callback()
    strategy = rank_jobs.SameStart(**sharing, **parallelism or {})
    data, devices = rank_jobs.shared_data("ranking", odd, part_count=4), 1 if sharing else ranks
    trainer = {"strategy": strategy, "devices": devices, **rank_jobs.TRAINING, **trainer}
    trained = fit(module, data, device, [first, perf, *callbacks], **trainer)
    return rank_jobs.outcome(module, *trained) | {
        "dense": {name: weight.cpu() for name, weight in strategy.lightning_module_state_dict().items()},
        "gradients": first.values,
        "rows": spooled_rows(perf, dist.get_rank()),
        "timeouts": {timeout_of(group._group) for group in strategy.mesh._groups.values() if group.size > 1},
        "held": module.recommender.model.encoder.layers[0].uvqk.weight.shape[0],
    }


def train_dlrmv4(ranks=1, parallelism=None, settings=None, divisor=20):
    """Four parts make each step's samples, on any number of ranks."""

    class Joined(SyntheticListening):
        def batch(self, *position):
            parts = []
            for number in np.split(np.arange(4), self.ranks)[self.rank]:
                (part := tiny.listening(batch_size=4)).trainer = SimpleNamespace(global_rank=number)
                parts.append(vars(part.batch(*position)))
            return SequenceBatch(**{name: rank_jobs.join([part[name] for part in parts]) for name in parts[0]})

    optimizers = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer("sgd", 0.5)}
    module, first = tiny.dlrmv4({"attention_divisor": divisor}, **optimizers, **settings or {}), FirstGradients()
    strategy = ShardedStrategy(**parallelism or {})
    trained = fit(module, tiny.listening(Joined, batches=4), callbacks=[first], strategy=strategy, devices=ranks)
    dense = strategy.lightning_module_state_dict()
    return rank_jobs.outcome(module, *trained) | {"dense": dense, "gradients": first.values}


def timeout_of(group):
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def ring_error(kernel, config, mask, dtype, head_dim=5):
    """The largest relative error of this rank's stripe of the output and the three gradients."""
    torch.manual_seed(0)
    inputs = torch.randn(sum(mask.lengths), 4, 2, head_dim).to(mask.offsets.device, dtype)
    reference = softmax_attention if kernel.needs_output else ReferenceAttention()
    expected = results(reference, inputs[:, :3].double(), inputs[:, 3].double(), mask)
    stripe = slice(dist.get_rank(), None, config.size)
    ring = RingAttention(kernel, Mesh(config.size, config.size), config)
    found = results(ring, inputs[stripe, :3], inputs[stripe, 3], mask)
    pairs = zip(found, (whole[stripe] for whole in expected), strict=True)
    return max(((mine - wanted).norm() / wanted.norm()).item() for mine, wanted in pairs)


class KeptByDropout(PlainOps):
    def output(self, attended, projection, weights, settings):
        if projection.u.requires_grad:
            projection.u.register_hook(lambda gradient: setattr(self, "mask", gradient != 0))
        return super().output(attended, projection, weights, settings)


def retrieval(parallelism, dropout):
    """Its losses, and the first layer's last dropout mask. All ranks' batches have one shape."""
    kept, data = KeptByDropout(), tiny.data("retrieval", batches=3, eval_batches=0)
    data.lengths = Distribution(min=9, max=9)
    module = tiny.module("retrieval", dropout=dropout, optimizer=DenseOptimizer("sgd", 0.01), ops=kept)
    return fit(module, data, strategy=ShardedStrategy(**parallelism), devices=2)[1], kept.mask


def product_rows():
    rows, data = ProductRows(), tiny.data("ranking", batches=3, eval_batches=0)
    data.lengths = Distribution(min=10, max=12)
    fit(tiny.module("ranking"), data, callbacks=[rows], strategy=ShardedStrategy(**TENSOR), devices=2)
    return rows.expected, rows.seen


def split_layers():
    """A layer's errors against float64 on one rank, and how far recompute moves its results under dropout."""
    dist.init_process_group("gloo")
    mesh, found = Mesh(2, 1, 2), {}
    group, host_group = mesh.along("tensor"), mesh.along("tensor", on_host=True)
    x, d_out = make_inputs(22, 24)
    mask, shape = make_mask([1, 0, 14, 7], x.device), (24, 4, 6)
    reference = make_layer(PlainOps(), *shape, attention=ReferenceAttention()).double()
    whole = one_pass(reference, x.double(), d_out.double(), mask)

    def run(ops, sequence, recompute, dropout):
        layer = make_layer(ops(), *shape, dropout, recompute, BucketedAttention())
        split_heads(layer, group, host_group, sequence)
        # Ranks that hold the same rows each have a part of their gradient.
        share = (0.25, 0.75)[group.rank]
        inputs = (each.chunk(2)[group.rank] for each in (x, d_out)) if sequence else (x, share * d_out)
        own = one_pass(layer, *inputs, mask, seed=group.rank)
        joined = {name: split.unshard(own.pop(name), host_group).to(x.device) for name, split in HEAD_SPLITS.items()}
        out, dx = own.pop("out"), own.pop("x")
        joined["out"] = group.all_gather(out) if sequence else out
        joined["x"] = group.all_gather(dx) if sequence else group.all_reduce(dx)
        return joined | {name: group.all_reduce(gradient) for name, gradient in own.items()}

    for ops, sequence in itertools.product((PlainOps, FusedOps), (False, True)):
        none, *others = (run(ops, sequence, recompute, 0.3) for recompute in ("none", "selective", "layer"))
        found[ops.__name__, sequence] = errors(run(ops, sequence, "none", 0), whole), [errors(x, none) for x in others]
    dist.destroy_process_group()
    return found


def on_two_ranks():
    found = {case: train(2, *settings) for case, settings in ON_TWO.items()}
    for name, parallelism in {"data": {}, "tensor": SEQUENCE, "context": context(2)}.items():
        found["retrieval", name], found["dropout", name] = retrieval(parallelism, 0)[0], retrieval(parallelism, 0.5)[1]
    found |= {("dlrmv4", case): train_dlrmv4(2, *settings) for case, settings in DLRMV4.items()}
    found["product rows"] = product_rows()
    found |= {(case, "uneven"): train(2, *ON_TWO[case], odd=True) for case in UNEVEN}
    saver = ModelCheckpoint("split", "{step}", every_n_train_steps=3, save_top_k=-1)
    found["adam"] = train(2, SEQUENCE, rule="adam", callbacks=[saver], enable_checkpointing=True)
    found["resumed"] = train(2, TENSOR, rule="adam", ckpt_path="split/step=3.ckpt")
    return found


def on_four_ranks():
    found = {case: train(4, *settings) for case, settings in ON_FOUR.items()}
    splits = [f"{a}x{b}" for a, b in splits_of(4)]
    mask = make_mask(RING_LENGTHS, **MASKS["everything"])
    for kernel in (PlainHSTUBlocks, PlainSoftmaxBlocks):
        for pair in itertools.product(splits, repeat=2):
            found[kernel.__name__, *pair] = ring_error(kernel(), ContextParallel(4, *pair), mask, torch.float32)
        for transit in ({"output_dtype": "bf16"}, {"gradient_dtype": "bf16"}):
            config = ContextParallel(4, "2x2", **transit)
            found[kernel.__name__, *transit] = ring_error(kernel(), config, mask, torch.float32)
    return found


class Syncs(Callback):
    """Where this thread waits for the GPU in the steps after the first, and whether their batches were pinned."""

    def __init__(self):
        self.places, self.pinned = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1:
            module._pipeline._next_batch = partial(self.watch, module._pipeline._next_batch)
            self.catching = warnings.catch_warnings(record=True)
            self.caught = self.catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            torch.cuda.set_sync_debug_mode("default")
            self.catching.__exit__()
            files = [each.filename for each in self.caught if "called a synchronizing" in str(each.message)]
            self.places = [file for file in files if not file.endswith("helpers.py")]  # Which reads the loss.

    def watch(self, next_batch, batches):
        if batch := next_batch(batches):
            tensors = batch.ids.values(), batch.ids.lengths(), batch.item_counts, batch.timestamps, batch.labels
            self.pinned += [each.is_pinned() for each in tensors if len(each)]
        return batch


def sharing_a_gpu():
    found = {case: train(2, *settings, device="cuda") for case, settings in ON_TWO.items()}
    plain = {"plain": ({}, {"pipeline": "prefetch"})}
    for case in ("plain", "balance-prefetch", "tensor-balance", "context-2x1-balance"):
        syncs = Syncs()
        train(2, *(ON_TWO | plain)[case], device="cuda", callbacks=[syncs], max_epochs=1, limit_val_batches=0)
        found[case, "syncs"] = syncs.places, syncs.pinned
    for case in ("sequence-balance", "tensor", "context-1x2"):
        found[case, "bf16"] = train(2, *ON_TWO[case], device="cuda", precision="bf16-mixed")
    mask = make_mask([1, 0, 1500, 2, 5, 0, 777, 1], "cuda")
    for kernel, split in itertools.product((TritonHSTUBlocks, FlashSoftmaxBlocks), ("1x2", "2x1")):
        found[kernel.__name__, split] = ring_error(kernel(), ContextParallel(2, split), mask, torch.bfloat16, 64)
    return found


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), Path(f"{sys.argv[1]}.rank{os.environ['RANK']}.pt"))
