"""Which rank owns an id's row, and how the id gets there."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchrec import KeyedJaggedTensor
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.types import NoWait, QuantizedCommCodecs

from recbench.kernels.jagged import joined
from recbench.kernels.tables import kernels_for
from recbench.kernels.tables.arguments import TableOffsets
from recbench.kernels.tables.hashing import mix, owner_rank

OwnerOf = Callable[[Tensor], Tensor]
Codecs = dict[str, QuantizedCommCodecs] | None
"""TorchRec's `qcomm_codecs_registry`, which says how rows and their gradients are packed for each exchange."""


class RowOwnership(NamedTuple):
    """Which part of a dynamic or offloaded table one rank holds."""

    owners: range = range(1)
    """The ranks that the rows are spread over."""
    rank: int = 0

    def of(self, rows: int) -> int:
        """A rank that owns nothing still gets a row, so that it can run the same code."""
        return -(-rows // len(self.owners)) if self.rank in self.owners else min(rows, 1)

    def owner_of(self, ids: Tensor, dynamic: bool) -> Tensor:
        """By hash. Each run of static ids is dealt out from a hashed start, so that no rank's rows have gaps."""
        count = len(self.owners)
        return self.owners.start + (owner_rank(ids, count) if dynamic else (ids + self._start(ids // count)) % count)

    def static_ids(self, rows: Tensor) -> Tensor:
        """The ids that this rank's rows belong to."""
        count = len(self.owners)
        return rows * count + (self.rank - self.owners.start - self._start(rows)) % count

    def static_rows(self, ids: Tensor) -> Tensor:
        return torch.div(ids, len(self.owners), rounding_mode="floor")

    def _start(self, rows: Tensor) -> Tensor:
        return mix(rows) % len(self.owners)


class Routing(nn.Module):
    """Like TorchRec's row-wise exchange, but with any choice of rank, and the ids left as they are."""

    def __init__(self, features: int, owner_of: OwnerOf, group: Any, pooled: bool) -> None:
        super().__init__()
        self._route = partial(route_bags if pooled else route_sequences, owner_of=owner_of, ranks=group.size())
        # Pipelines look for this name, and merge the exchanges of sizes.
        self._dist = KJTAllToAll(group, [features] * group.size())

    def forward(self, features: KeyedJaggedTensor) -> tuple[Any, Tensor | None]:
        """The pending exchange and, for sequences, which of the rows that come back is each id's."""
        routed, places = self._route(features)
        return self._dist(routed), places


def route_bags(features: KeyedJaggedTensor, owner_of: OwnerOf, ranks: int) -> tuple[KeyedJaggedTensor, None]:
    """Each rank's part of every bag, rank after rank. It sends back the sums, which repeats make no larger."""
    ids, lengths, weights = features.values().long(), features.lengths(), features.weights_or_none()
    owners = owner_of(ids)
    order = owners.int().argsort(stable=True)

    bags = torch.repeat_interleave(lengths, output_size=len(ids))
    routed_lengths = lengths.new_zeros(ranks * len(lengths))
    routed_lengths.index_add_(0, owners * len(lengths) + bags, lengths.new_ones(len(ids)))
    routed = KeyedJaggedTensor(
        keys=features.keys() * ranks,
        values=ids[order],
        weights=None if weights is None else weights[order],
        lengths=routed_lengths,
        stride=features.stride(),
    )
    return routed, None


def route_sequences(features: KeyedJaggedTensor, owner_of: OwnerOf, ranks: int) -> tuple[KeyedJaggedTensor, Tensor]:
    """Each feature's distinct ids as one sequence for each rank, with their counts as its weights.

    Under a power law, the owner of the commonest id would otherwise get many times the mean, and all would wait for it.
    """
    ids, count = features.values().long().contiguous(), len(features.keys())
    offsets = table_offsets(features.offsets(), count)
    with torch.cuda.device_of(ids):  # Triton launches on the current device.
        distinct = kernels_for(ids.device).deduplicate(ids, offsets)
    feature = torch.repeat_interleave(offsets.bounds.diff(), output_size=len(ids))
    # The lanes of repeats go last, and nowhere.
    keys = torch.where(distinct.sightings > 0, owner_of(distinct.ids) * count + feature, ranks * count).int()
    keys, order = keys.sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))[distinct.inverse]
    every_key = torch.arange(ranks * count + 1, dtype=torch.int32, device=ids.device)
    lengths = torch.searchsorted(keys, every_key, out_int32=True).diff()

    sizes = lengths.tolist()  # The exchange would wait for these anyway.
    sent = order[: sum(sizes)]
    values, counts = distinct.ids[sent], distinct.sightings[sent].float()
    return KeyedJaggedTensor(features.keys() * ranks, values, counts, lengths, stride=1, length_per_key=sizes), places


def table_offsets(offsets: Tensor, tables: int) -> TableOffsets:
    """From the offsets of as many bags or sequences for each table."""
    each = (len(offsets) - 1) // tables
    return TableOffsets((offsets[::each] if each else offsets.expand(tables + 1)).int().contiguous())


def keep_ids_local(collection: Any) -> None:
    """For one of TorchRec's collections on one rank, whose exchange with itself would wait for the device."""
    create = collection._create_input_dist  # Called with the first batch.

    def create_local(*args: Any, **kwargs: Any) -> None:
        create(*args, **kwargs)
        collection._input_dists[:] = [_Staying() for _ in collection._input_dists]

    collection._create_input_dist = create_local


class _Staying(nn.Module):
    def forward(self, features: KeyedJaggedTensor) -> NoWait:
        return NoWait(NoWait(features))


class PaddedSums(nn.Module):
    """Sends row-wise bags back at one size for all ranks, as gloo cannot gather the gradients of unequal batches."""

    def __init__(self, exchange: RwPooledEmbeddingDist, rank: int) -> None:
        super().__init__()
        self._exchange, self._rank = exchange, rank

    def forward(self, sums: Tensor, context: Any) -> Any:
        samples = context.batch_size_per_rank
        if len(set(samples)) == 1:
            return self._exchange(sums, context)
        pending = self._exchange(pad_sequence(list(sums.split(samples)), batch_first=True).flatten(0, 1))
        pending.callbacks.append(lambda padded: padded[: samples[self._rank]])
        return pending


def allow_unequal_batches(collection: Any) -> None:
    """For one of TorchRec's collections on several ranks."""
    exchanges, rank = collection._output_dists, dist.get_rank()
    exchanges[:] = [PaddedSums(each, rank) if isinstance(each, RwPooledEmbeddingDist) else each for each in exchanges]


def select_features(features: KeyedJaggedTensor, names: list[str]) -> KeyedJaggedTensor:
    """Unlike KeyedJaggedTensor.permute, it sends nothing to the device, and copies nothing if they are adjacent."""
    if features.keys() == names:
        return features
    (ids, lengths, weights), sizes = select_tensors(features, names)
    return KeyedJaggedTensor(names, ids, weights, lengths, stride=features.stride(), length_per_key=sizes)


def select_tensors(features: KeyedJaggedTensor, names: list[str]) -> tuple[tuple[Tensor, Tensor, Any], list[int]]:
    """Those features' ids, lengths and weights, if they have any; and how many ids each has."""
    if features.keys() == names:
        return (features.values(), features.lengths(), features.weights_or_none()), features.length_per_key()
    place = {name: index for index, name in enumerate(features.keys())}
    runs: list[list[int]] = []
    for index in (place[name] for name in names):
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])

    def join(tensor: Tensor, starts: list[int]) -> Tensor:
        return joined([tensor[starts[first] : starts[last]] for first, last in runs])

    weights, starts, samples = features.weights_or_none(), features.offset_per_key(), features.stride()
    lengths = join(features.lengths(), [index * samples for index in range(len(starts))])
    tensors = join(features.values(), starts), lengths, None if weights is None else join(weights, starts)
    return tensors, [features.length_per_key()[place[name]] for name in names]
