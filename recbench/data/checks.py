"""Checks batches against their schema, so that a mistake in a source of data is named before a kernel trips over it."""

import warnings
from collections.abc import Mapping
from copy import copy

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recbench.data.batch import Batch, ClickBatch, SequenceBatch
from recbench.data.schema import ClickSchema, Feature, Schema, SequenceSchema
from recbench.errors import UsageError

TableRows = Mapping[str, int | None]
"""By entry of model.tables: a static table's rows, or 0 if it takes them from the schema. None for a dynamic one."""

_INTEGERS = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def rows_for(feature: Feature, tables: TableRows) -> int | None:
    return tables.get(feature.name, tables.get(feature.group or "", 0))


def check_batch(batch: Batch, schema: Schema) -> None:
    """Its types and shapes, and how many ids each feature has."""
    if isinstance(schema, ClickSchema):
        _check_clicks(batch, schema)
    elif isinstance(schema, SequenceSchema):
        _check_sequences(batch, schema)


def in_schema_order(batch: Batch, schema: Schema) -> Batch:
    """TorchRec notes the order of the first batch's features, and would send a later one's ids to the wrong tables."""
    for field, weighted in (("ids", False), ("weighted_ids", True)):
        keyed, names = getattr(batch, field), [each.name for each in schema.features if each.weighted == weighted]
        if names and (found := [] if keyed is None else keyed.keys())[: len(names)] != names:
            if missing := [name for name in names if name not in found]:
                raise UsageError(f"A batch lacks the feature {missing[0]!r}. Give it lengths of 0 where it has no ids.")
            order = [found.index(name) for name in dict.fromkeys([*names, *found])]
            setattr(batch := copy(batch), field, keyed.permute(order).sync())
    return batch


def check_ids(batch: Batch, schema: Schema, tables: TableRows) -> None:
    """For every batch, as FBGEMM would take row 0 for an id beyond its table."""
    features = {feature.name: feature for feature in schema.features}
    for keyed in (batch.ids, batch.weighted_ids):
        if keyed is None or not keyed.values().is_cpu:
            continue
        ids, ends = keyed.values().long().numpy(), keyed.offset_per_key()
        filled = [(name, start) for name, start, end in zip(keyed.keys(), ends, ends[1:], strict=False) if end > start]
        # Without a sign, a negative id is among the largest.
        largest = np.maximum.reduceat(ids.view(np.uint64), [start for _, start in filled]) if filled else ids[:0]
        for (name, _), worst, signed in zip(filled, largest.tolist(), largest.view(np.int64).tolist(), strict=True):
            if feature := features.get(name):
                _check_id(feature, worst, signed, rows_for(feature, tables))


def _check_id(feature: Feature, unsigned: int, signed: int, rows: int | None) -> None:
    if rows and rows < (feature.id_count or 0):
        return  # The table is refused, whatever the ids.
    if rows is not None and unsigned >= (limit := rows or feature.id_count or 2**64):
        raise UsageError(
            f"The feature {feature.name!r} has the id {signed}, which is outside the {limit:,} rows of its table. "
            "Mend the ids, raise the feature's id_count in the schema, or make the table dynamic."
        )
    if feature.id_count and unsigned >= feature.id_count:
        beyond = f"The feature {feature.name!r} has ids outside its id_count of {feature.id_count:,}"
        warnings.warn(f"{beyond}. Its table takes them, but the schema is wrong.", stacklevel=1)


def _check_clicks(batch: Batch, schema: ClickSchema) -> None:
    if not isinstance(batch, ClickBatch):
        raise UsageError(f"a ClickSchema describes a ClickBatch, and this is a {type(batch).__name__}.")
    samples = len(batch.labels)
    _require("labels", batch.labels, _FLOATS, (samples,) if schema.tasks == 1 else (samples, schema.tasks))
    _require("dense", batch.dense, _FLOATS, (samples, schema.dense))
    if batch.weights is not None:
        _require("weights", batch.weights, _FLOATS, (samples,))
        if not (batch.weights >= 0).all():
            raise UsageError(f"weights cannot be {batch.weights.min():g}. Give each sample one of 0 or more.")
    _warn_of_labels(batch.labels, 1, "A click model's loss and AUC need 0 or 1")
    _lengths(batch, schema, samples)


def _check_sequences(batch: Batch, schema: SequenceSchema) -> None:
    if not isinstance(batch, SequenceBatch):
        raise UsageError(f"a SequenceSchema describes a SequenceBatch, and this is a {type(batch).__name__}.")
    if not (sequences := len(items := batch.host_item_counts)):
        return
    candidates = batch.host_candidate_counts
    _require("item_counts", batch.item_counts, _INTEGERS, (sequences,))
    _require("candidate_counts", batch.candidate_counts, _INTEGERS, (sequences,))
    if items.max() > schema.max_items:
        raise UsageError(f"a sequence has {items.max()} items, but the schema's max_items is {schema.max_items}.")
    if (candidates > items * schema.candidates).any():
        limit = (
            "more candidates than items, which include them" if schema.candidates else "candidates, unlike the schema"
        )
        raise UsageError(f"a sequence has {limit}.")
    for name, lengths in _lengths(batch, schema, sequences).items():
        wanted, rule = (np.ones_like(items), "sequence") if name in schema.context else (items, "item")
        if len(wrong := np.flatnonzero(lengths != wanted)):
            found = f"sequence {wrong[0]} has {lengths[wrong[0]]} for its {items[wrong[0]]} items"
            hint = " If it has one for each item, set per_item in its Feature." * (rule == "sequence")
            raise UsageError(f"the feature {name!r} needs one id for each {rule}, but {found}.{hint}")
    if schema.tasks:
        labelled = int((candidates if schema.candidates else items).sum())
        _require("labels", batch.labels, (*_INTEGERS, torch.int16, torch.uint8, torch.bool), (labelled,))
        _warn_of_labels(batch.labels, 2**schema.tasks - 1, f"Only a bit for each of {schema.tasks} task(s) is read")
    if batch.holdout is not None:
        _require("holdout.items", batch.holdout.items, _INTEGERS, (sequences,))
        _require("holdout.seen", batch.holdout.seen, _INTEGERS, (2, batch.holdout.seen.shape[-1]))
        if (last := int(torch.cat([batch.holdout.items, batch.holdout.seen[1]]).max())) >= (schema.item_count or 2**63):
            raise UsageError(f"holdout has the item {last}, but the schema has {schema.item_count} items.")
    if schema.timestamps:
        _require("timestamps", batch.timestamps, (*_INTEGERS, torch.float64, torch.float32), (int(items.sum()),))
    if schema.action_bits:
        _require("action_bits", batch.action_bits, (*_INTEGERS, torch.int16, torch.uint8), (int(items.sum()),))
        if len(odd := (bits := np.asarray(batch.action_bits))[bits >> schema.action_bits != 0]):
            raise UsageError(f"action_bits has the value {odd[0]}, but the schema has {schema.action_bits} bit(s).")


def _warn_of_labels(labels: Tensor | None, most: int, rule: str) -> None:
    """Not a refusal, since a model of the user's own may read them otherwise."""
    values = np.asarray([] if labels is None else labels.tolist()).ravel()
    if len(odd := values[~((values >= 0) & (values <= most))]):
        warnings.warn(f"The first batch has the label {odd[0]:g}. {rule}.", stacklevel=1)


def _lengths(batch: Batch, schema: Schema, samples: int) -> dict[str, np.ndarray]:
    """Each feature's, once it is found where it belongs."""
    lengths = {}
    for feature in schema.features:
        field, name = "weighted_ids" if feature.weighted else "ids", feature.name
        keyed = getattr(batch, field)
        if not isinstance(keyed, KeyedJaggedTensor) or name not in keyed.keys():  # noqa: SIM118
            raise UsageError(f"the schema's feature {name!r} is not in the batch's `{field}`. Use keyed_ids.")
        if len(keyed.lengths()) != samples * len(keyed.keys()):
            raise UsageError(f"{', '.join(map(repr, keyed.keys()))} must each have a length for {samples} samples.")
        lengths[name] = keyed.lengths().view(len(keyed.keys()), samples)[keyed.keys().index(name)].cpu().numpy()
        count = keyed.length_per_key()[keyed.keys().index(name)]
        if lengths[name].sum() != count or (lengths[name] < 0).any():
            raise UsageError(f"the feature {name!r} has {count} ids, but lengths that add up to {lengths[name].sum()}.")
        total = (sum(keyed.length_per_key()),)
        _require(f"{field}, which holds {name!r},", keyed.values(), _INTEGERS, total)
        if feature.weighted:
            _require(f"the weights of {name!r}", keyed.weights_or_none(), _FLOATS, total)
    return lengths


def _require(name: str, value: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.dtype not in dtypes or value.shape != shape:
        raise UsageError(
            f"{name} must be {dtypes[0]} of shape {list(shape)}, not {value.dtype} of {list(value.shape)}."
        )
