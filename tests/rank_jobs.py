"""Run by each of two ranks, and then of three, for test_ranks.py, which reads what they save."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import tiny
import torch
from helpers import fit, spooled_rows, spooling_callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torchrec import KeyedJaggedTensor

from recbench.data import Distribution, FeatureGroup, InteractionLog, SyntheticClicks, SyntheticSequences, keyed_ids
from recbench.data.files import read_interactions
from recbench.embeddings import Frequency, Table, TableOptimizer
from recbench.embeddings.static import local_shards
from recbench.errors import UsageError
from recbench.models.dlrm import DLRMConfig
from recbench.parallel.config import Transit
from recbench.training import DLRM, DenseOptimizer, HSTURetrieval, ShardedStrategy

DYNAMIC = {"dynamic": True, "rows": 2048}
LAYOUTS = {
    "table_wise": ({"sharding": "table_wise"}, ["base", "sparse_dist"]),
    "row_wise": ({"sharding": "row_wise"}, ["base", "sparse_dist"]),
    "column_wise": ({"sharding": "column_wise"}, ["sparse_dist"]),
    "data_parallel": ({"sharding": "data_parallel"}, ["sparse_dist"]),
    "dynamic": (DYNAMIC, ["base", "sparse_dist", "prefetch"]),
    "dynamic_cached": (DYNAMIC | {"placement": "cached", "cache_rows": 240}, ["prefetch"]),
    "dynamic_table_wise": (DYNAMIC | {"sharding": "table_wise"}, ["prefetch"]),
    "dynamic_column_wise": (DYNAMIC | {"sharding": "column_wise"}, ["sparse_dist"]),
    "static_host": ({"placement": "host"}, ["prefetch"]),
}
CASES = [
    (kind, layout, pipeline)
    for kind in ("ranking", "dlrm")
    for layout, (_, pipelines) in LAYOUTS.items()
    for pipeline in pipelines
]
MOVED_TO_THREE = [
    case for case in CASES if case[1] in ("row_wise", "dynamic_cached", "dynamic_table_wise", "static_host")
]
LARGE = 30_000
LARGE_TABLES = {
    "dynamic": {"dynamic": True, "rows": LARGE, "prefill": LARGE},
    "table_wise": {"placement": "host", "sharding": "table_wise"},
    "fbgemm": {"sharding": "row_wise"},
}
TRAINING = {"max_epochs": 2, "val_check_interval": 4}
PARTS = 6
BF16, IN_16_BITS = Transit("bf16", "bf16", "bf16"), ("row_wise", "dynamic")
MAIN_TABLE = {"ranking": "item", "dlrm": "plain_0"}


class SameStart(ShardedStrategy):
    """Draws the dense weights on the CPU. Lightning would use the GPU, whose random numbers differ."""

    def tensor_init_context(self, empty_init=None):
        return nullcontext()


def make_module(kind, layout, pipeline):
    # Plain SGD, since an adaptive rule would hide gradients of the wrong scale.
    optimizers = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer("sgd", 0.5)}
    return tiny.module(kind, table=LAYOUTS[layout][0], dropout=0, pipeline=pipeline, **optimizers)


def join(parts):
    first = parts[0]
    if isinstance(first, KeyedJaggedTensor):
        keys = first.keys()
        weights = first.weights_or_none()
        if weights is not None:
            weights = np.concatenate([part[key].weights() for key in keys for part in parts])
        lengths = {key: np.concatenate([part[key].lengths() for part in parts]) for key in keys}
        ids = {key: np.concatenate([part[key].values() for part in parts]) for key in keys}
        return keyed_ids({key: (lengths[key], ids[key]) for key in keys}, weights)
    return {torch.Tensor: torch.cat, np.ndarray: np.concatenate}.get(type(first), lambda _: None)(parts)


def shared_data(kind, odd=False, part_count=PARTS):
    """The same global batches on 1, 2 or 3 ranks. If `odd`, their parts differ in size, and some are empty."""

    class Joined(SyntheticClicks if kind == "dlrm" else SyntheticSequences):
        def batch(self, *position):
            parts = []
            for number in np.split(np.arange(part_count), self.ranks)[self.rank]:
                part = tiny.data(kind, batch_size=3)
                if odd:
                    part.batch_size = [number, 0, number // 3, 3][position[-1] % 4]
                part.trainer = SimpleNamespace(global_rank=number)
                parts.append(part.batch(*position))
            parts = [part for part in parts if len(part.labels if kind == "dlrm" else part.item_counts)] or parts[:1]
            batch = type(parts[0])(**{name: join([vars(part)[name] for part in parts]) for name in vars(parts[0])})
            if odd and batch.ids.stride():
                batch.ids[MAIN_TABLE[kind]].values().mul_(-(2**61) - 1)
            return batch

    return tiny.data(kind, Joined)


def held_values(tables):
    """This rank's values of each table, by id and first column, four at a time."""
    blocks = []
    for name, collection in tables.collections.items():
        if name.startswith("static"):
            for shard in local_shards(collection, tables.specs, tables.seed):
                ids = torch.arange(len(shard.weights)) + shard.first_row
                blocks.append((shard.spec, ids, shard.first_column, shard.weights))
        elif name.startswith("replicated") and torch.distributed.get_rank() == 0:
            blocks += [
                (spec, torch.arange(spec.rows), 0, weights)
                for spec, weights in zip(collection.specs, collection.weights, strict=True)
            ]
    for store in tables.stores():
        if store.ownership.rank not in store.ownership.owners:
            continue
        store.placement.flush()
        for table, weights in enumerate(store.placement.home.weights.split(store.directory.capacities)):
            spec = store.specs[table]
            dynamic = spec.table.dynamic
            ids = (
                store.directory.id_map.entries(table).keys
                if dynamic
                else store.ownership.static_ids(torch.arange(len(weights)))
            )
            blocks.append((spec, ids, spec.columns.start, weights[: len(ids)]))
    values = {name: {} for name in tables.specs}
    for spec, ids, first, weights in blocks:
        for id_, row in zip(ids.tolist(), weights.tolist(), strict=True):
            values[spec.name] |= {(id_, first + at): row[at : at + 4] for at in range(0, len(row), 4)}
    return values


def outcome(module, trainer, losses):
    return {
        "losses": losses,
        "dense": {name: weight.cpu() for name, weight in module.recommender.model.state_dict().items()},
        "values": held_values(module.recommender.tables),
        "quality": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "plan": module.sharded.plan_description,
    }


def resumed_losses(case, folder=Path(), **settings):
    path = folder / "-".join(case) / "step=3.ckpt"
    return fit(make_module(*case), shared_data(case[0]), ckpt_path=path, **TRAINING, **settings)[1]


def untrained_retrieval(folder, table, **settings):
    module = HSTURetrieval(tables={"item": table}, optimizer=DenseOptimizer(lr=0), table_optimizer=TableOptimizer(lr=0))
    return outcome(module, *fit(module, InteractionLog(str(folder / "log.csv"), batch_size=4), **settings))["quality"]


def overfilled(ranks, callbacks=(), **settings):
    table = {"dynamic": True, "rows": 200, "placement": "cached", "cache_share": 1.0, "eviction": Frequency(5)}
    module, perf = tiny.module("dlrm", table=table, pipeline="prefetch"), spooling_callback()
    _, losses = fit(module, shared_data("dlrm"), callbacks=[perf, *callbacks], devices=ranks, max_epochs=4, **settings)
    return losses, spooled_rows(perf, torch.distributed.get_rank()).filter(like="table/").sort_index(axis=1)


def odd_losses(kind, ranks, device="cpu", part_count=PARTS, strategy=None):
    module = make_module(kind, "dynamic_cached", "prefetch")
    module.tables = {
        name: replace(table, sharding=None if table.dynamic else "table_wise") for name, table in module.tables.items()
    }
    settings = {"strategy": strategy or SameStart(), "devices": ranks, "limit_val_batches": 0}
    return fit(module, shared_data(kind, True, part_count), device, [spooling_callback()], **settings)[1]


def counted(ranks):
    """Sequences in a table that goes by how often each id is seen: its outcome, scores and bytes looked up."""
    module, perf = make_module("ranking", "dynamic", "prefetch"), spooling_callback()
    module.tables["item"] = replace(module.tables["item"], admit_after=3, eviction=Frequency(5))
    found = outcome(module, *fit(module, shared_data("ranking"), callbacks=[perf], devices=ranks))
    entries = module.recommender.tables.stores()[0].directory.id_map.entries(0)
    scores = dict(zip(entries.keys.tolist(), entries.scores.tolist(), strict=True))
    rows = spooled_rows(perf, torch.distributed.get_rank())
    return found | {"scores": scores, "bytes": rows["table/item/bytes_looked_up"].to_numpy()}


def in_16_bits(kind, layout, transit, ranks):
    module = make_module(kind, layout, "base")
    return outcome(module, *fit(module, shared_data(kind), strategy=ShardedStrategy(transit=transit), devices=ranks))


TRANSITS = [(kind, layout, BF16) for kind in MAIN_TABLE for layout in IN_16_BITS]
TRANSITS += [
    ("ranking", "dynamic", Transit(**{part: dtype})) for part, dtype in (vars(BF16) | {"rows": "fp16"}).items()
]


def overflow_on_one_rank():
    module = tiny.module("dlrm", table={"placement": "cached", "cache_rows": 500, "sharding": "table_wise"})
    trainer, _ = fit(module, tiny.data("dlrm"), devices=2)
    if trainer.global_rank == 1:  # As a GPU would, some time after the batch.
        module.recommender.tables.stores()[0].placement.index.state.overflow.fill_(501)
    try:
        trainer.save_checkpoint("overflowed")
    except UsageError as error:
        return str(error)


def bytes_read():
    return psutil.Process().io_counters().read_chars


def flip_a_bit(path, share):
    """On all ranks together."""
    torch.distributed.barrier()
    if not torch.distributed.get_rank():
        with path.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, place := int(share * path.stat().st_size))
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), place)
    torch.distributed.barrier()


def shares_read(ranks):
    """Of checkpoints that are nearly all rows. Two ranks save them."""

    class Metered(ShardedStrategy):
        def load_checkpoint(self, path, weights_only=None):
            before, checkpoint = bytes_read(), super().load_checkpoint(path, weights_only)
            size = sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
            shares[path] = (bytes_read() - before) / size
            return checkpoint

    def run(name, **settings):
        module = DLRM(tables={"wide": Table(16, **LARGE_TABLES[name])}, network=DLRMConfig([4], [4]))
        data = SyntheticClicks({"wide": FeatureGroup(Distribution(max=LARGE - 1))}, batch_size=8)
        return fit(module, data, strategy=Metered(), devices=ranks, max_steps=1, **settings)[0]

    shares = {}
    for name in LARGE_TABLES:
        if ranks == 2:
            run(name).save_checkpoint(name)
        torch.distributed.barrier()
        run(name, ckpt_path=name)
    if ranks == 3:
        flip_a_bit(next(Path("dynamic/stores").glob("*rank0.pt")), 0.99)  # In the part that rank 1 reads.
        try:
            run("dynamic", ckpt_path="dynamic")
        except UsageError as error:
            shares["damaged"] = str(error)
    return shares


def reading_the_cache():
    """What a rank reads of a sound one, and whether it gets the right items from one that is then damaged."""

    def set_up():
        data, before = InteractionLog("long.parquet", batch_size=4), bytes_read()
        data.trainer = SimpleNamespace(global_rank=torch.distributed.get_rank(), world_size=2)
        data.setup("fit")
        return data._main, bytes_read() - before

    sound = read_interactions(Path("long.parquet"))
    items, size, entry = np.array(sound.items), sound.items.nbytes + sound.seconds.nbytes, Path(sound.items.filename)
    share, mended = set_up()[1] / size, []
    for place in (0.1, 0.9):
        flip_a_bit(entry, place)
        mended.append(np.array_equal(set_up()[0].items, items))
    with patch.dict(os.environ, RECBENCH_CACHE_DIR=f"cache of node {torch.distributed.get_rank()}"):
        flip_a_bit(Path(set_up()[0].items.filename), 0.9)  # No other rank can check this for rank 0.
        mended.append(np.array_equal(set_up()[0].items, items))
    return share, mended


def on_two_ranks():
    results = {}
    for case in CASES:
        module = make_module(*case)
        saver = ModelCheckpoint("-".join(case), "{step}", every_n_train_steps=3, save_top_k=-1)
        trained = fit(module, shared_data(case[0]), callbacks=[saver], enable_checkpointing=True, devices=2, **TRAINING)
        results[case] = outcome(module, *trained) | {"resumed": resumed_losses(case, devices=2)}

    saver = ModelCheckpoint("overfilled", "{step}", every_n_train_steps=20, save_top_k=-1)
    results["overfilled"] = overfilled(2, [saver], enable_checkpointing=True)
    results["overfilled, resumed"] = overfilled(2, ckpt_path="overfilled/step=20.ckpt")
    results["odd"] = {kind: odd_losses(kind, 2) for kind in MAIN_TABLE}
    results["counted"] = counted(2)
    results |= {case: in_16_bits(*case, 2) for case in TRANSITS}
    results["read"], results["cache"] = shares_read(2), reading_the_cache()
    results["overflow"] = overflow_on_one_rank()
    results["retrieval"] = [
        untrained_retrieval(Path(), Table(8, placement=place), devices=2) for place in ("device", "host")
    ]
    perf, straggler = spooling_callback(), tiny.Fault(step=3, rank=1, sleep=1)
    fit(tiny.module("dlrm"), tiny.data("dlrm"), callbacks=[perf, straggler], devices=2)
    return results | {"steps": spooled_rows(perf, torch.distributed.get_rank())}


def on_three_ranks():
    results = {case: {"resumed": resumed_losses(case, devices=3)} for case in MOVED_TO_THREE}
    results["read"] = shares_read(3)
    return results | {"overfilled, resumed": overfilled(3, ckpt_path="overfilled/step=20.ckpt")}


def stored_losses(kind, device, ranks):
    """With no table in FBGEMM, whose plan would want a device for each rank."""
    module, strategy = make_module(kind, "dynamic_cached", "prefetch"), SameStart("gloo")
    module.tables = {
        name: table if table.dynamic else Table(table.dim, placement="host") for name, table in module.tables.items()
    }
    strategy.parallel_devices = [torch.device(device, 0) if device == "cuda" else torch.device(device)] * ranks
    return fit(module, shared_data(kind), device, strategy=strategy, **TRAINING)[1]


def sharing_a_gpu():
    return {kind: {"losses": stored_losses(kind, "cuda", 2)} for kind in ("ranking", "dlrm")}


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")
