"""What a model of any kind is made of: its modules' names, its embedding tables, and the memory that they hold."""

import gc
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recbench.counts import UPDATE, Count, TableGroup

_WRAPPED = {"module", "_dmp_wrapped_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPED |= {"_forward_module"}
_PLAIN_LOOKUPS = nn.Embedding.forward, nn.EmbeddingBag.forward
_WEIGHT_BUFFERS, _STATE_BUFFERS = ("weights_", "lxu_cache_weights"), ("momentum", "prev_iter", "row_counter")


class Inventory:
    """A module goes by its path from the outermost one that holds it, whether or not that one is ever called."""

    def __init__(self) -> None:
        self.optimizers: set[Optimizer] = set()
        """Those that were seen to step."""
        self._roots: list[nn.Module] = []
        self._names: dict[int, str] = {}
        # Of a LightningModule only the children are called, and under accumulation no optimizer may step for long.
        found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module | Optimizer)]
        self._holders = {id(child): module for module in found for _, child in _children(module)}
        self._all_optimizers = [each for each in found if isinstance(each, Optimizer) and "param_groups" in vars(each)]

    def name_of(self, module: nn.Module, within_another: bool) -> str | None:
        """None for one that is no part of the model that calls it, such as an activation that was made on the spot."""
        if id(module) not in self._names and not within_another:
            lineage = [module]
            while (holder := self._holders.get(id(lineage[-1]))) is not None and holder not in lineage:
                lineage.append(holder)
            self._roots.append(root := lineage[-1])
            # Two towers of one class need two names. A loss that is made anew in every step does not.
            alike = (
                sum(type(each) is type(root) and bool(_weights(each)) for each in self._roots) if _weights(root) else 1
            )
            self._name(root, f"{type(root).__name__}#{alike}" if alike > 1 else "")
        return self._names.get(id(module))

    def memory(self, device: torch.device, tables: Iterable[TableGroup]) -> dict[str, float]:
        weights = {id(weight) for root in self._roots for weight in _weights(root)}
        its_own = {each for each in self._all_optimizers if not weights.isdisjoint(map(id, _trained_by(each)))}
        return _memory_held(device, self._roots, tables, self.optimizers | its_own)

    def _name(self, module: nn.Module, path: str) -> None:
        if id(module) in self._names:
            return
        self._names[id(module)] = own = path or type(module).__name__
        for label, child in _labelled(_children(module)):
            prefix = path if label[0].isalpha() else own
            self._name(child, path if label in _WRAPPED else f"{prefix}.{label}".removeprefix("."))


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Not through `named_children`, which TorchRec's modules override."""
    return [(name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    found, waiting = set[int](), [module]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found.add(id(part))
            waiting += [child for _, child in _children(part)]
            yield part


def _weights(module: nn.Module) -> list[Tensor]:
    return [weight for part in _parts(module) for weight in part._parameters.values() if weight is not None]


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _labelled(children: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module]]:
    """Repeats of one block share a label: `*` if they are all that there is, and otherwise their numbers, as `1-9`."""

    def block(pair: tuple[str, nn.Module]) -> object:
        return (type(pair[1]), [each.shape for each in _weights(pair[1])]) if pair[0].isdecimal() else pair[0]

    for _, group in groupby(children, block):
        names, alike = zip(*group, strict=True)
        label = names[0] if len(alike) == 1 else "*" if len(alike) == len(children) else f"{names[0]}-{names[-1]}"
        yield from ((label, child) for child in alike)


class TorchTable:
    """An `nn.Embedding` or `nn.EmbeddingBag`. Its backward pass only makes a gradient."""

    backward_kind = "gradient"

    def __init__(self, module: nn.Embedding | nn.EmbeddingBag, name: str) -> None:
        self._module, self.table_names = module, [name]
        self.gradient_bytes = 0 if module.sparse else module.weight.nbytes
        """What the backward pass writes, however few the ids."""

    def table_memory(self) -> Iterator[tuple[Tensor, float]]:
        yield self._module.weight, 0

    def ids_of(self, input: Tensor, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        return input

    def counts(self, out: Tensor, input: Tensor, *_: Any, **__: Any) -> tuple[Count, Count]:
        weight, streamed = self._module.weight, input.nbytes + out.nbytes
        rows = len(np.unique(input.cpu().numpy())) * weight.shape[1] * weight.itemsize
        return Count(streamed + rows), Count(streamed)


class FbgemmTables:
    """One of FBGEMM's table-batched kernels, which hold TorchRec's sharded tables and update them in backward."""

    backward_kind, gradient_bytes = UPDATE, 0

    def __init__(self, module: Any, name: str) -> None:
        self._module, self.table_names = module, module.table_names or [name]

    def table_memory(self) -> Iterator[tuple[Tensor, float]]:
        for name, tensor in self._tensors():
            if not name.endswith("_uvm"):  # It passes for the device's, and is on the host.
                yield tensor, name.startswith(_STATE_BUFFERS)

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [*self._module.named_buffers(), *self._module.named_parameters()]

    def ids_of(self, indices: Tensor, *_: Any, **__: Any) -> Tensor:
        return indices

    def counts(self, out: Tensor, indices: Tensor, offsets: Tensor, *_: Any, **__: Any) -> tuple[Count, Count]:
        module, streamed = self._module, indices.nbytes + offsets.nbytes + out.nbytes
        tables = module.feature_table_map
        samples, uneven = divmod(len(offsets) - 1, len(tables))
        if uneven or module.weights_uvm.numel():
            return Count(streamed), Count(streamed)
        # On the host, where sorting takes none of the device's memory.
        ids = np.split(indices.cpu().numpy(), offsets.cpu().numpy()[np.arange(1, len(tables)) * samples])
        weights = 0.0
        for table, (_rows, dim, *_place) in enumerate(module.embedding_specs):
            own = np.concatenate([part for part, its in zip(ids, tables, strict=True) if its == table])
            weights += len(np.unique(own)) * dim * module.weights_precision.bit_rate() / 8
        sizes = [(tensor.nbytes, name) for name, tensor in self._tensors()]
        state, held = (
            sum(size for size, name in sizes if name.startswith(kind)) for kind in (_STATE_BUFFERS, _WEIGHT_BUFFERS)
        )
        return Count(streamed + weights), Count(streamed + 2 * weights * (1 + state / held))


def tables_in(module: nn.Module, name: str) -> TorchTable | FbgemmTables | None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and type(module).forward in _PLAIN_LOOKUPS:
        return TorchTable(module, name)
    return FbgemmTables(module, name) if type(module).__name__ == "SplitTableBatchedEmbeddingBagsCodegen" else None


def optimizer_count(optimizer: Optimizer) -> Count:
    """Each weight and its state are read and written once, and its gradient is read."""
    dense = [weight for weight in _trained_by(optimizer) if weight.grad is not None and not weight.grad.is_sparse]
    state = [optimizer.state.get(weight) for weight in dense]
    return Count(3 * sum(each.nbytes for each in _tensors(dense)) + 2 * sum(each.nbytes for each in _tensors(state)))


def _memory_held(
    device: torch.device, roots: Iterable[nn.Module], tables: Iterable[TableGroup], optimizers: Iterable[Optimizer]
) -> dict[str, float]:
    """Bytes on the device. Tensors that share their memory count once, as the first of these that they are."""
    held, seen = dict.fromkeys(("tables", "dense weights", "optimizer state"), 0.0), set[int]()

    def add(tensor: Tensor, name: str, state_share: float = 0) -> None:
        if tensor.device.type == device.type and (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            held[name] += storage.nbytes() * (1 - state_share)
            held["optimizer state"] += storage.nbytes() * state_share

    for group in tables:
        for whole, state_share in group.table_memory():
            for tensor in _tensors(whole):
                add(tensor, "tables", state_share)
    for part in (part for root in roots for part in _parts(root)):
        for tensor in _tensors([*part._parameters.values(), *part._buffers.values()]):
            add(tensor, "tables" if isinstance(part, nn.Embedding | nn.EmbeddingBag) else "dense weights")
    for optimizer in optimizers:
        for weight in _tensors(_trained_by(optimizer)):
            add(weight, "dense weights")
        for tensor in _tensors(list(optimizer.state.values())):
            add(tensor, "optimizer state")
    return held


def _tensors(values: Any) -> Iterator[Tensor]:
    """The dense ones among them. Of a ShardedTensor or a DTensor, this rank's parts."""
    if isinstance(values, dict | list):
        for each in values.values() if isinstance(values, dict) else values:
            yield from _tensors(each)
    elif hasattr(values, "local_shards"):
        yield from _tensors([getattr(shard, "tensor", shard) for shard in values.local_shards()])
    elif hasattr(values, "_local_tensor"):
        yield from _tensors(values._local_tensor)
    elif isinstance(values, Tensor) and values.layout == torch.strided:
        yield values
