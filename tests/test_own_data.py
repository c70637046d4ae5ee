"""A source of the user's own is checked against its schema."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import fit, recbench, stored_runs
from test_docs import assert_shown, blocks, example

from recbench.data import Holdout, SyntheticClicks, SyntheticSequences, keyed_ids
from recbench.errors import UsageError


def changed(kind, change, at=0, **settings):
    class Changed(SyntheticClicks if kind == "dlrm" else SyntheticSequences):
        def batch(self, split, epoch, index):
            batch = super().batch(split, epoch, index)
            return replace(batch, **change(batch)) if index == at else batch

    return tiny.data(kind, Changed, **settings)


def with_feature(name, change):
    def with_ids(batch):
        features = {key: (ids.lengths().numpy(), ids.values().numpy()) for key, ids in batch.ids.to_dict().items()}
        features[name] = change(*features[name])
        return {"ids": keyed_ids({key: parts for key, parts in features.items() if parts})}

    return with_ids


def with_id(name, value):
    return with_feature(name, lambda lengths, ids: (lengths, np.r_[ids[:-1], value]))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("dlrm", lambda batch: {"dense": batch.dense.double()}, r"dense must be torch.float32 .* not torch.float64"),
        ("dlrm", lambda batch: {"dense": batch.dense[:, :3]}, r"dense must be .* \[8, 4\], not .* \[8, 3\]"),
        ("dlrm", lambda batch: {"dense": batch.dense.numpy()}, "dense must be a tensor, not ndarray"),
        ("dlrm", lambda batch: {"labels": batch.labels[:, None]}, r"labels must be .* \[8\]"),
        ("dlrm", lambda batch: {"labels": batch.labels.long()}, "labels must be torch.float32"),
        ("dlrm", lambda batch: {"weights": torch.ones(3)}, "weights must be"),
        ("dlrm", lambda _: {"weights": -torch.ones(8)}, "weights cannot be -1"),
        ("dlrm", with_feature("plain_1", lambda lengths, ids: (lengths, ids / 2)), "'plain_1' must be integers"),
        ("retrieval", lambda _: {"holdout": None}, "Give evaluation batches a `holdout`"),
        ("retrieval", lambda _: {"holdout": Holdout(torch.full((8,), 10**6), torch.ones(2, 0).long())}, "item 1000000"),
        ("dlrm", lambda _: {"weighted_ids": None}, "'weighted' is not in the batch's `weighted_ids`"),
        ("dlrm", with_feature("plain_1", lambda *_: None), "'plain_1' is not in the batch's `ids`"),
        ("dlrm", with_feature("plain_1", lambda lengths, ids: (lengths, ids[1:])), r"'plain_1' has \d+ ids, but"),
        ("dlrm", with_id("plain_1", 1000), "'plain_1' has the id 1000, which is outside the 1,000 rows"),
        ("dlrm", with_id("plain_2", -1), "'plain_2' has the id -1"),
        (
            "ranking",
            with_feature("user", lambda ones, ids: (2 * ones, ids.repeat(2))),
            "'user' needs one id for each seq",
        ),
        ("ranking", with_feature("action", lambda n, ids: (n * 0 + 1, ids[:8])), "'action' needs one id for each item"),
        ("ranking", lambda batch: {"labels": batch.labels[1:]}, "labels must be"),
        ("ranking", lambda _: {"timestamps": None}, "timestamps must be a tensor"),
        ("ranking", lambda batch: {"host_item_counts": batch.host_item_counts + 99}, "max_items is 15"),
        ("retrieval", lambda batch: {"host_candidate_counts": batch.host_item_counts}, "candidates, unlike the schema"),
    ],
)
def test_a_wrong_first_batch_is_refused_by_name(kind, change, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny.module(kind), changed(kind, change))


@pytest.mark.parametrize("kind", ["dlrm", "ranking"])
def test_labels_that_are_no_flags_get_a_warning(kind):
    with pytest.warns(UserWarning, match="The first batch has the label 5"):
        changed(kind, lambda batch: {"labels": batch.labels * 0 + 5}).check_first_batch("train")


def test_the_order_of_a_batchs_features_does_not_matter():
    turned = changed("dlrm", lambda batch: {"ids": batch.ids.permute([*range(len(batch.ids.keys()))][::-1])}, at=2)
    assert fit(tiny.module("dlrm"), turned)[1] == fit(tiny.module("dlrm"), tiny.data("dlrm"))[1]
    with pytest.raises(UsageError, match="A batch lacks the feature 'plain_1'"):
        fit(tiny.module("dlrm"), changed("dlrm", with_feature("plain_1", lambda *_: None), at=2))


@pytest.mark.parametrize("settings", [{}, {"pool": 6}, {"workers": 1}], ids=str)
def test_no_id_of_a_later_batch_goes_to_row_0(settings, device):
    with pytest.raises(UsageError, match="'plain_1' has the id 5000"):
        fit(tiny.module("dlrm"), changed("dlrm", with_id("plain_1", 5000), at=4, **settings), device)


@pytest.mark.parametrize("table", [{"dynamic": True}, {"table": {"rows": 5001}}], ids=str)
def test_an_id_beyond_the_schema_that_its_table_can_take_gets_a_warning(table):
    with pytest.warns(UserWarning, match="'plain_0' has ids outside its id_count of 1,000"):
        assert len(fit(tiny.module("dlrm", **table), changed("dlrm", with_id("plain_0", 5000), at=4))[1]) == 6


@pytest.mark.slow
def test_the_manuals_example_learns_and_is_recorded_as_an_input():
    Path("ads.py").write_text(code := example("own-data.md", "python"))
    Path("ads.yaml").write_text(example("own-data.md", "yaml"))
    assert_shown("own-data.md", recbench("run", "ads.yaml")[0])
    (run,) = stored_runs("ads")
    assert run.data.metrics["val/auc"] > 0.99
    assert [each.dataset.name for each in run.inputs.dataset_inputs] == ["Ads"]

    exec(code.replace('Feature("shop", SHOPS)', 'Feature("shop", 40)'), defined := {})
    with pytest.raises(UsageError) as refusal:
        defined["Ads"](batch_size=200).check_first_batch("train")
    assert str(refusal.value) == blocks("own-data.md")[-1][1].strip()
