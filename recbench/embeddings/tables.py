"""All of a model's embedding tables, behind one lookup."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

from recbench.data.batch import Batch
from recbench.data.lookups import Embeddings
from recbench.embeddings.config import Table, TableOptimizer, TableSpec
from recbench.embeddings.eviction import Recency, is_built_in
from recbench.embeddings.portable import lend
from recbench.embeddings.routing import Codecs
from recbench.embeddings.sharded_collection import GraphInputs, StoredCollection
from recbench.embeddings.static import ReplicatedCollection, fused_kernels, local_shards
from recbench.embeddings.store import RowStore
from recbench.errors import UsageError

Holder = Literal["fbgemm", "store", "replica"]
TableKernelsName = Literal["fbgemm", "recbench"]


@torch.fx.wrap  # The sparse-dist pipeline traces Tables.forward, and must not look inside this.
def _collect(pending: list[Any], blanks: KeyedJaggedTensor | None) -> Embeddings:
    return Embeddings(pending, blanks)


class Tables(nn.Module):
    """Tables that can be looked up together form a collection. None holds memory until it is sharded."""

    def __init__(
        self,
        specs: list[TableSpec],
        pooled: bool,
        optimizer: TableOptimizer,
        seed: int,
        device: torch.device,
        ranks: int,
        batches_per_step: int = 1,
        table_kernels: TableKernelsName = "fbgemm",
        lookup_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.specs = {spec.name: spec for spec in specs}
        self.pooled, self.optimizer, self.seed = pooled, optimizer, seed
        self.batches_per_step, self.lookup_dtype, self._ranks = batches_per_step, lookup_dtype, ranks
        self.holders = {spec.name: _holder(spec.table, optimizer, device, batches_per_step > 1) for spec in specs}
        self._taken_over = [
            name for name in self.specs if (table_kernels, self.holders[name]) == ("recbench", "fbgemm")
        ]
        self.holders.update(dict.fromkeys(self._taken_over, "store"))
        self.members = self._group(ranks)
        self.collections = nn.ModuleDict({name: self._build(alike) for name, alike in self.members.items()})
        self._stored = {name: each for name, each in self.collections.items() if isinstance(each, StoredCollection)}
        self._steps, self._lr = 0, optimizer.lr

    def forward(self, batch: Batch) -> Embeddings:
        # A lookup is pipelined only if it takes a field of the batch as it is.
        lookups = [
            collection(batch.weighted_ids if self.members[name][0].weighted else batch.ids)
            for name, collection in self.collections.items()
        ]
        return _collect(lookups, batch.blanks)

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Within a step, around the next one's lookups. That step then starts with each store's `begin_step`."""
        self._read_ahead(True)
        try:
            yield
        finally:
            self._read_ahead(False)

    def why_not_captured(self) -> str | None:
        """What keeps the lookups and their updates out of a CUDA graph, if anything does."""
        if self._ranks > 1:
            return "they are exchanged between ranks"
        if self.batches_per_step > 1:
            return "their gradients are accumulated"
        for name, holder in self.holders.items():
            if holder != "store":
                kind = "held by FBGEMM" if holder == "fbgemm" else "data_parallel"
                return f"{self.specs[name].setting} is {kind}"
        return next(filter(None, map(RowStore.why_not_captured, self.stores())), None)

    def begin_captured_step(self, batch: Batch, room: Callable[[int], int], rows: Mapping[str, int]) -> GraphInputs:
        """The host's part of a training step, before its graphs. Returns the inputs of `captured_lookup`.

        `room` rounds up a number of ids in bags. `rows` has the length to which each feature's sequences are padded.
        """
        inputs: GraphInputs = {}
        for stored in self.stored().values():
            features = batch.weighted_ids if stored.specs[0].weighted else batch.ids
            inputs |= stored.begin_captured_step(features, room, rows)
        if batch.blanks is not None:
            for name, own in zip(
                batch.blanks.keys(), batch.blanks.values().split(batch.blanks.length_per_key()), strict=True
            ):
                inputs[f"blanks of {name}"] = own, rows.get(name, len(own))
        return inputs

    def captured_lookup(self, inputs: Mapping[str, Tensor], rows: Mapping[str, int]) -> Embeddings:
        """The device's part, on padded inputs. Each store's result has a new leaf, whose backward pass updates it."""
        blocks = [block for stored in self.stored().values() for block in stored.captured_lookup(inputs)]
        for at, block in enumerate(blocks):
            if (is_blank := inputs.get(f"blanks of {block.features[0]}")) is not None:
                blocks[at] = block._replace(values=block.values.masked_fill(is_blank.bool()[:, None], 0))
        return Embeddings.of(blocks)

    def join(self) -> None:
        """Ends the work that `captured_lookup` has forked to other streams."""
        for store in self.stores():
            store.join()

    def initialize(self, device: torch.device, owners: Mapping[str, range], codecs: Codecs = None) -> None:
        """Once TorchRec has sharded its collections. `owners` has the ranks of each stored one."""
        for collection in self.fused():
            for shard in local_shards(collection, self.specs, self.seed):
                shard.fill()
        for replicated in self._replicated():
            replicated.lookup_dtype = self.lookup_dtype
            replicated.initialize(self.seed)
        for name, stored in self.stored().items():
            stored.allocate(self.optimizer, self.seed, device, owners[name], codecs)
            stored.store.portable = stored.specs[0].name in self._taken_over

    def stored(self) -> dict[str, StoredCollection]:
        return self._stored

    def stores(self) -> list[RowStore]:
        return [collection.store for collection in self.stored().values()]

    def set_learning_rate(self, lr: float) -> None:
        """For the lookups from now on. `optimizer` keeps the rate that was configured."""
        if lr == self._lr:
            return
        self._lr, optimizer = lr, replace(self.optimizer, lr=lr)
        for collection in self.fused():
            for _, kernel in fused_kernels(collection):
                kernel.set_learning_rate(lr)
        for replicated in self._replicated():
            replicated.optimizer = optimizer
        for store in self.stores():
            store.optimizer = optimizer

    def check_accumulation(self) -> None:
        """Refuses tables that would not train as they do on all of a step's batches at once."""
        if self.fused():
            raise UsageError(
                "FBGEMM holds these tables, and cannot accumulate their gradients. "
                "Build a new module for a Trainer with accumulate_grad_batches."
            )
        for spec in self.specs.values():
            if spec.table.admit_after > 1:
                raise UsageError(
                    f"{spec.setting}.admit_after cannot be exact under accumulation, as a step's earlier batches would "
                    "read zeros for an id that a later one admits. Remove it, or trainer.accumulate_grad_batches."
                )

    def after_backward(self) -> None:
        """Of a step's last batch."""
        self._steps += 1
        for replicated in self._replicated():
            replicated.step(self._steps)

    def after_evaluation(self) -> None:
        for store in self.stores():
            store.synchronize()
        self._set_fbgemms_step(self._steps)  # FBGEMM has counted each evaluation batch as a step.

    def sharded_state(self) -> dict[str, Any]:
        """The rows and optimizer state of the tables that FBGEMM can hold, as tensors that know their place."""
        state: dict[str, Any] = lend([store for store in self.stores() if store.portable])
        for collection in self.fused():
            optimizer = collection.fused_optimizer.state_dict()["state"]
            for key, weights in collection.state_dict().items():
                table = key.split(".")[1]
                state[f"{table}.weight"] = weights
                state |= optimizer.get(key, {})
        for replicated in self._replicated():
            state |= replicated.live_state()
        return state

    def set_optimizer_step(self, step: int) -> None:
        """Adam corrects its bias by the step, which is counted outside the optimizer's state."""
        self._steps = step
        self._set_fbgemms_step(step)
        for store in self.stores():
            if store.portable:
                store.resume_at(step)

    def fused(self) -> list[Any]:
        ours = StoredCollection | ReplicatedCollection
        return [each for each in self.collections.values() if not isinstance(each, ours)]

    def _read_ahead(self, reading: bool) -> None:
        for store in self.stores():
            store.reads_ahead = reading
        if self.optimizer.name == "adam":  # FBGEMM counts a step at its lookup.
            self._set_fbgemms_step(self._steps + 1)

    def _set_fbgemms_step(self, step: int) -> None:
        for collection in self.fused():
            for _, kernel in fused_kernels(collection):
                kernel.set_optimizer_step(step)
                kernel.iter_cpu.fill_(step)

    def _replicated(self) -> list[ReplicatedCollection]:
        return [each for each in self.collections.values() if isinstance(each, ReplicatedCollection)]

    def _build(self, specs: list[TableSpec]) -> nn.Module:
        if self.holders[specs[0].name] == "store":
            return StoredCollection(specs, self.pooled, self.lookup_dtype)
        if self.holders[specs[0].name] == "replica":
            return ReplicatedCollection(specs, self.pooled, self.optimizer)
        config, meta = EmbeddingBagConfig if self.pooled else EmbeddingConfig, torch.device("meta")
        tables = [
            config(spec.rows, spec.dim, spec.name, DataType(spec.table.dtype.upper()), [spec.name]) for spec in specs
        ]
        fused = (
            EmbeddingBagCollection(tables, specs[0].weighted, meta)
            if self.pooled
            else EmbeddingCollection(tables, meta)
        )
        self.optimizer.apply_to(fused)
        return fused

    def _group(self, ranks: int) -> dict[str, list[TableSpec]]:
        members: defaultdict[str, list[TableSpec]] = defaultdict(list)
        leaders: dict[Hashable, str] = {}
        # Stores come first, as a prefetch starts with their lookup. It slows least the long kernels of the others.
        for spec in sorted(self.specs.values(), key=lambda spec: self.holders[spec.name] != "store"):
            holder, sharding = self.holders[spec.name], spec.table.sharding
            weighted = "_weighted" if spec.weighted else ""
            if holder == "replica":
                members[f"replicated{weighted}"].append(spec)
            elif holder == "fbgemm":  # TorchRec's sequence lookups have one width.
                members[f"static{weighted}" + ("" if self.pooled else f"_{spec.dim}")].append(spec)
            elif sharding == "column_wise":
                members.update({f"stored_{spec.name}:{part.columns.start}": [part] for part in spec.slices()})
            elif sharding == "table_wise" and ranks > 1:
                members[f"stored_{spec.name}"].append(spec)
            else:
                members["stored_" + leaders.setdefault(_kind_of_store(spec), spec.name)].append(spec)
        return dict(members)


def _kind_of_store(spec: TableSpec) -> Hashable:
    """Tables of one kind share a store. Offloaded and expiring ones are counted by the store, so need their own."""
    table, eviction = spec.table, spec.table.eviction or Recency()
    if table.placement != "device" or eviction.ttl:
        return spec.entry, spec.rows, spec.weighted
    policy = (type(eviction), *vars(eviction).items()) if is_built_in(eviction) else id(eviction)
    return spec.weighted, table.dim, table.dtype, table.dynamic, policy, table.admit_after


def _holder(table: Table, optimizer: TableOptimizer, device: torch.device, accumulates: bool) -> Holder:
    if table.sharding == "data_parallel":
        return "replica"
    # FBGEMM cannot hold an update back. It has no Adam for the CPU, and its Adam fails on fp16 rows.
    beyond_fbgemm = accumulates or (optimizer.name == "adam" and (device.type != "cuda" or table.dtype == "fp16"))
    return "store" if table.dynamic or table.placement != "device" or beyond_fbgemm else "fbgemm"
