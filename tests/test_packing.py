import io
import pickle
from copy import copy, deepcopy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import JaggedTensor, KeyedJaggedTensor

from recbench.data import ClickBatch, Holdout
from recbench.data.batch import TensorBundle
from recbench.data.checks import in_schema_order
from recbench.data.packing import buffer_of
from recbench.models.hstu_tasks import with_pool


@dataclass(kw_only=True)
class OwnBatch(ClickBatch):
    mask: torch.Tensor
    scale: torch.Tensor
    turned: torch.Tensor
    nothing: torch.Tensor
    nested: Holdout
    note: str = "kept"


def own_batch():
    return OwnBatch(
        **vars(tiny.data("dlrm").batch("train", 0, 0)),
        mask=torch.tensor([True, False, True]),
        scale=torch.tensor(1.5, dtype=torch.bfloat16),
        turned=torch.arange(6).view(2, 3).T,
        nothing=torch.zeros(0, 3),
        nested=Holdout(torch.arange(3), torch.ones(2, 5, dtype=torch.int16)),
    )


def sequences():
    return tiny.data("ranking").batch("val", 0, 0)


def contents(part):
    """As plain values that can be compared."""
    if isinstance(part, TensorBundle):
        return type(part), {name: contents(each) for name, each in vars(part).items()}
    if isinstance(part, KeyedJaggedTensor):
        tensors = [contents(each) for each in (part.values(), part.lengths(), part.weights_or_none())]
        return part.keys(), part.stride(), part.length_per_key_or_none(), part.offset_per_key_or_none(), tensors
    return (type(part), part.dtype, part.shape, part.tolist()) if isinstance(part, torch.Tensor | np.ndarray) else part


def is_packed(batch):
    return buffer_of(batch._parts()[0]) is not None


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})

    @property
    def copies(self):
        return self.names.count("_to_copy") + self.names.count("copy_")


@pytest.mark.parametrize("make", [own_batch, sequences])
def test_packing_changes_no_value_type_or_field(make, device):
    batch = make()
    packed = batch._packed()
    assert is_packed(packed)
    assert not is_packed(batch)
    assert contents(packed) == contents(packed.to(device)) == contents(batch.to(device).to("cpu")) == contents(batch)


def test_a_packed_batch_moves_in_one_copy_and_keeps_its_sizes_on_the_host():
    batch = own_batch()._packed()
    batch.ids.to_dict()
    with Calls() as calls:
        moved = batch.to("meta")
    assert calls.copies == 1
    assert is_packed(moved)
    assert [(each.dtype, each.shape) for each in moved._parts()[0]] == [(x.dtype, x.shape) for x in batch._parts()[0]]
    assert moved.ids.offset_per_key() == batch.ids.offset_per_key()
    assert moved.ids.to_dict()["plain_1"].values().is_meta


def reordered(batch):
    schema = tiny.data("dlrm").schema
    return in_schema_order(batch, replace(schema, features=schema.features[::-1]))


def changed_in_place(batch):
    batch.dense.mul_(2).t_()
    batch.ids.values().add_(1)
    return batch


def given_other_memory(batch):
    batch.labels.data = torch.arange(3.0)
    return batch


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (own_batch, lambda batch: replace(batch, dense=batch.dense + 1)),
        (own_batch, lambda batch: replace(batch, dense=batch.dense[1:, ::2], weighted_ids=None)),
        (own_batch, reordered),
        (own_batch, changed_in_place),
        (own_batch, given_other_memory),
        (sequences, lambda batch: with_pool(batch, 7, np.random.default_rng(0))),
    ],
)
def test_a_change_to_a_packed_batch_moves_with_it(make, change, device):
    changed = change(make()._packed())
    assert contents(changed.to(device)) == contents(changed._packed()) == contents(change(make())) != contents(make())


def test_slices_of_a_large_tensor_move_without_the_rest():
    whole = torch.arange(10_000)
    assert Holdout(whole[:3], whole[4:8]).to("meta").items.untyped_storage().nbytes() == 24


def test_changing_one_tensor_does_not_spoil_the_gradient_through_another():
    batch, weight = own_batch()._packed(), torch.ones((), requires_grad=True)
    loss = (batch.dense * weight).sum()
    batch.labels.zero_()
    loss.backward()
    assert weight.grad == pytest.approx(batch.dense.sum())


def test_parts_that_cannot_be_packed_move_by_themselves():
    jagged = JaggedTensor(torch.arange(3), lengths=torch.tensor([1, 2]))
    moved = replace(own_batch(), mask=jagged, scale=torch.ones(2, requires_grad=True))._packed().to("meta")
    assert is_packed(moved)
    assert moved.mask.values().is_meta
    assert moved.scale.is_meta
    assert moved.scale.requires_grad


def test_a_packed_batch_can_be_copied_and_saved():
    batch, file = own_batch()._packed(), io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(batch)), deepcopy(batch)):
        assert contents(other) == contents(batch)
    assert copy(batch).dense is batch.dense


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [False, True])
def test_a_pinned_batch_takes_one_transfer_and_one_record(inplace):
    batch, stream = own_batch().pin_memory(), torch.cuda.Stream()
    assert all(tensor.is_pinned() for tensor in batch._parts()[0] if tensor.numel())
    assert batch.pin_memory().dense is batch.dense
    with Calls() as calls:
        moved = batch.to(torch.device("cuda"), non_blocking=True, data_copy_stream=stream if inplace else None)
    assert calls.copies == 1
    assert len({tensor.untyped_storage() for tensor in moved._parts()[0]}) == 1
    moved.record_stream(stream)
    torch.cuda.synchronize()
    assert moved.dense.is_cuda
    assert contents(moved) == contents(own_batch())
