"""The row stores behind a dynamic collection, and the module through which PyTorch moves, copies and saves them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.optim.fused import FusedOptimizer

from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.directory import Capacity
from recbench.embeddings.state_dicts import (
    LentEntries,
    Ranks,
    SavedTable,
    Shares,
    TableState,
    entry_names,
    export,
    restore,
)
from recbench.embeddings.store import Request, RowStore
from recbench.errors import UsageError
from recbench.kernels.jagged import joined


def mark_as_fused(weight: nn.Parameter) -> None:
    """As TorchRec marks the weights that its kernels update, for its plans and `in_backward_optimizer_filter`."""
    vars(weight).update(_in_backward_optimizers=[None], _optimizer_classes=[None], _optimizer_kwargs=[{}])


class _Placeholder(nn.Module):
    """What the rest of PyTorch sees of one table. The rows are in a store, and `TablesModule` saves and loads them."""

    def __init__(self, spec: TableSpec, entries: list[str], device: torch.device | str | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, spec.dim, dtype=torch.float32, device=device))
        """It has no rows. It says where the table is, and whether it is frozen."""
        for name in entries:
            if name != "weight":  # get_model_state_dict looks each key up as an attribute.
                self.register_buffer(name, None)

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


class _RowOptimizer(FusedOptimizer):
    """Holds the settings that a scheduler may change. The state is saved with the rows, in the module's state dict."""

    def __init__(self, tables: dict[str, _Placeholder], optimizer: TableOptimizer) -> None:
        super().__init__({}, {}, [{"params": [], "lr": optimizer.lr, "eps": optimizer.eps}])
        self._tables = tables
        self.take_weights()

    def take_weights(self) -> None:
        """Again after a move. If one on `meta` were left here, TorchRec would clip none of the model's gradients."""
        self.params = {name: table.weight for name, table in self._tables.items()}
        (settings,) = self.param_groups
        settings["params"] = list(self.params.values())

    def step(self, closure: Any = None) -> None:
        """The backward pass has already updated the rows."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """The rows keep no gradients."""


class _Group(NamedTuple):
    """Neighbouring tables that are alike, and so share a store."""

    store: RowStore
    shares: Shares
    features_per_table: int

    @property
    def features(self) -> int:
        return len(self.store.specs) * self.features_per_table


class DynamicTables:
    """One rank's part of a collection's tables. They take no memory until they are first used."""

    def __init__(
        self,
        specs: list[TableSpec],
        features_per_table: list[int],
        optimizer: TableOptimizer,
        seed: int,
        path: str,
        device: torch.device | str | None,
    ) -> None:
        """`path` is the name of their `TablesModule` in the collection."""
        self.specs, self._ranks, self._optimizer, self._seed = specs, Ranks(), optimizer, seed
        self._features = {spec.name: count for spec, count in zip(specs, features_per_table, strict=True)}
        self.placeholders = {spec.name: _Placeholder(spec, entry_names(spec, optimizer), device) for spec in specs}
        by_weight = {f"{path}.{name}.weight": table for name, table in self.placeholders.items()}
        self.row_optimizer = _RowOptimizer(by_weight, optimizer)
        self._groups: list[_Group] = []
        self._parked: dict[str, TableState] = {}
        """The tables' contents after a move or a copy, until they are next used."""
        self._lent = LentEntries()

    @property
    def device(self) -> torch.device:
        return self.placeholders[self.specs[0].name].weight.device

    @property
    def optimizer(self) -> TableOptimizer:
        (settings,) = self.row_optimizer.param_groups
        return replace(self._optimizer, lr=settings["lr"], eps=settings["eps"])

    def would_train(self, training: bool) -> bool:
        """Whether a lookup now inserts ids and updates rows, given its module's mode."""
        if not (training and torch.is_grad_enabled()):
            return False
        self.check_optimizer()
        trainable = {table.weight.requires_grad for table in self.placeholders.values()}
        if len(trainable) > 1:
            raise UsageError("A dynamic collection is frozen as a whole. Put the frozen tables in one of their own.")
        if (trains := trainable.pop()) and torch._C._current_graph_task_id() != -1:
            raise UsageError(
                "A dynamic table cannot be recomputed in the backward pass, as each lookup admits and evicts ids. "
                "Call the collection outside the function that activation checkpointing wraps."
            )
        return trains

    def look_up(self, features: KeyedJaggedTensor, pooled: bool, trains: bool) -> Tensor:
        """[samples, all features' dims] for bags, and [ids, dim] for sequences. `features` are in the tables' order."""
        self._lent.check_unchanged()
        groups, optimizer, results = self._allocate(), self.optimizer, []
        if features.device() != self.device:
            raise UsageError(f"The ids are on {features.device()}, but the dynamic tables are on {self.device}.")
        parts = features.split([group.features for group in groups]) if len(groups) > 1 else [features]
        with torch.cuda.device_of(features.values()):  # Triton launches on the current device.
            for group, part in zip(groups, parts, strict=True):
                store, request = group.store, Request.of(part, pooled, len(group.store.specs))
                store.optimizer = optimizer
                results.append(store.train(request) if trains else store.evaluate(request))
        return joined(results, dim=int(pooled))

    def spread_over(self, ranks: Ranks) -> None:
        """Keeps this rank's part of the contents."""
        self._park()
        self._ranks = ranks
        self._check_ranks_agree()
        self._allocate()
        # Not before: if DDP replicates a parameter with these marks, it clears every gradient after the backward pass.
        for table in self.placeholders.values():
            mark_as_fused(table.weight)

    def prepare_move(self, device: torch.device) -> None:
        if device != self.device:
            self._park()

    def reset(self) -> None:
        self._groups, self._parked, self._lent = [], {}, LentEntries()

    def check_optimizer(self) -> None:
        if any(any(getattr(table.weight, "_optimizer_classes", ())) for table in self.placeholders.values()):
            raise UsageError(
                "apply_optimizer_in_backward cannot train a dynamic table. Leave its parameters out of that call, and "
                "give the collection optimizer=TableOptimizer(...)."
            )

    def keys(self) -> list[str]:
        return [f"{spec.name}.{name}" for spec in self.specs for name in entry_names(spec, self._optimizer)]

    def state_dict(self) -> dict[str, Tensor]:
        self._lent.check_unchanged()
        states = self._export()
        for state in states.values():
            self._lent.add(state)
        return {f"{table}.{name}": entry for table, state in states.items() for name, entry in state.items()}

    def load_state_dict(self, entries: dict[str, Tensor]) -> None:
        """A table that has none of them keeps its contents."""
        states: dict[str, TableState] = {}
        for key, entry in entries.items():
            table, _, name = key.partition(".")
            states.setdefault(table, {})[name] = entry
        if states:
            self._load(states if len(states) == len(self.specs) else self._export() | states)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": [], "_parked": self._whole_contents(), "_lent": LentEntries()}

    def _check_ranks_agree(self) -> None:
        """Each keeps only its own ids of what it holds, so a state that one rank has loaded would lose the rest."""
        if self._ranks.group:
            with self._building():
                steps = [int(self._parked[spec.name]["step"]) if self._parked else 0 for spec in self.specs]
                own = torch.tensor(steps, device=self.device)
                everyones = [torch.empty_like(own) for _ in range(self._ranks.size)]
                dist.all_gather(everyones, own, group=self._ranks.group)
            if any(each.tolist() != steps for each in everyones):
                raise UsageError("The ranks' dynamic tables differ. Load the same state on every rank before sharding.")

    def _allocate(self) -> list[_Group]:
        if not self._groups:
            self._load(self._parked)
        return self._groups

    def _park(self) -> None:
        self._parked, self._groups = self._whole_contents(), []

    def _whole_contents(self) -> dict[str, TableState]:
        if self._ranks.group:
            raise UsageError("Sharded dynamic tables cannot be moved, copied or pickled. Use their state_dict().")
        self._lent.check_unchanged()
        return self._export() if self._groups else self._parked

    def _export(self) -> dict[str, TableState]:
        with self._building():
            states = [state for group in self._allocate() for state in export(group.store, group.shares, self._ranks)]
        return dict(zip(self.placeholders, states, strict=True))

    def _load(self, states: dict[str, TableState]) -> None:
        """Builds new stores, with contents for all the tables, or for none."""

        def kind(spec: TableSpec) -> object:
            return (spec.entry, saved[spec.name].shares, saved[spec.name].step) if saved else spec.entry

        with self._building():
            saved = {
                spec.name: SavedTable(spec, self._optimizer, states[spec.name], self._ranks, self.device)
                for spec in (self.specs if states else [])
            }
            self._groups = []  # Only once the contents are known to fit, but before their memory is needed again.
            self._groups = [self._build(list(alike), saved) for _, alike in groupby(self.specs, kind)]
        self._parked, self._lent = {}, LentEntries()

    def _build(self, specs: list[TableSpec], saved: dict[str, SavedTable]) -> _Group:
        ranks, first = self._ranks, specs[0]
        shares = saved[first.name].shares if saved else Shares.even(first, ranks.size)
        capacity = Capacity(shares.rows[ranks.own], shares.waiting[ranks.own])
        if len(specs) * max(*shares.rows, *shares.waiting) >= 2**31:
            raise UsageError(f"{first.entry!r} has over 2^31 rows on one rank. Lower num_embeddings, or add ranks.")
        store = RowStore(specs, self.optimizer, self._seed, self.device, ranks.ownership, capacity=capacity)
        if saved:
            restore(store, [saved[spec.name] for spec in specs])
        return _Group(store, shares, self._features[first.name])

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Keeps the caller's inference mode, default device and current GPU from shaping what outlives the call."""
        if self.device.type not in ("cpu", "cuda"):
            raise UsageError(
                f"The dynamic tables are on {self.device}, and can be used only on a CPU or a CUDA device. "
                "Shard the model with sharders(), or call its to_empty(device=...)."
            )
        gpu = self.device if self.device.type == "cuda" else -1
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), torch.cuda.device(gpu):
            yield


class TablesModule(nn.ModuleDict):
    """Stands where TorchRec's collections have their dict of tables, and passes PyTorch's calls on."""

    def __init__(self, tables: DynamicTables) -> None:
        super().__init__(tables.placeholders)
        self._tables = tables

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + key: entry for key, entry in self._tables.state_dict().items()}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, _: Any, strict: bool, missing: list, unexpected: list, __: list
    ) -> None:
        """Errors are raised, as DistributedModelParallel drops those that are only listed."""
        given = {key.removeprefix(prefix): entry for key, entry in state_dict.items() if key.startswith(prefix)}
        expected = self._tables.keys()
        missing += [prefix + key for key in expected if key not in given]
        unexpected += [prefix + key for key in given if key not in expected]
        self._tables.load_state_dict({key: given[key] for key in expected if key in given})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda`, `half` and the like call."""
        moved = fn(torch.empty(0, dtype=torch.float32, device=self._tables.device))
        if moved.dtype != torch.float32:
            raise UsageError("A dynamic table cannot be cast. Set its config's data_type, and cast the other modules.")
        self._tables.prepare_move(moved.device)
        super()._apply(fn, recurse)
        self._tables.row_optimizer.take_weights()
        return self
