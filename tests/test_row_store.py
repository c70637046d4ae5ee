"""A RowStore against a dictionary, and its policies and refusals."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stores import EXTREMES, Reports, held_ids, make_store, request

from recbench.embeddings import Eviction, Frequency, Recency, TimeToLive, snapshots
from recbench.embeddings.routing import RowOwnership
from recbench.errors import UsageError
from recbench.kernels.tables.hashing import initial_rows, table_salt
from recbench.records import recording_to

PLACEMENTS = [{}, {"placement": "host"}, {"placement": "cached", "cache_rows": 16}]
POLICIES = [Recency(), Frequency(half_life=2), TimeToLive(2), Frequency(ttl=3)]


def first_row(id_, table="a"):
    return initial_rows(table_salt(0, table), torch.tensor([id_]), range(8), 0.05)[0].numpy()


class Dictionary:
    """What a dynamic table should do, id by id. Only the choice of victims is the store's, and that is checked."""

    def __init__(self, rows, optimizer, eviction, admit_after, dtype):
        self.capacity, self.optimizer, self.ttl, self.admit_after = rows, optimizer, eviction.ttl, admit_after
        self.dtype = np.float16 if dtype == "fp16" else np.float32
        self.rows, self.last_used, self.waiting, self.step = {}, {}, Counter(), 0

    def alive(self, id_, step):
        return id_ in self.rows and not (self.ttl and step - self.last_used[id_] > self.ttl)

    def read(self, ids, step):
        rows = [self.rows[id_]["weights"] if self.alive(id_, step) else np.zeros(8) for id_ in ids]
        return np.array(rows, np.float32).reshape(-1, 8)

    def admit(self, ids, held, in_flight):
        self.step += 1
        alive_before, inserts = {id_ for id_ in self.rows if self.alive(id_, self.step - 1)}, 0
        for id_, sightings in Counter(ids).items():
            if not self.alive(id_, self.step):
                self.waiting[id_] += sightings
                if self.waiting[id_] < self.admit_after:
                    continue
                self.waiting[id_], inserts = 0, inserts + 1
                self.rows[id_] = {"weights": first_row(id_).astype(self.dtype), "mean": 0, "square": 0}
            self.last_used[id_] = self.step

        assert len(set(held)) == len(held) == min(len(self.rows), self.capacity)
        assert set(held) <= set(self.rows)
        for id_ in set(self.rows) - set(held):
            assert self.last_used[id_] <= self.step - in_flight
            del self.rows[id_]
        alive = sum(self.alive(id_, self.step) for id_ in self.rows)
        return {"inserts": inserts, "evictions": len(alive_before) + inserts - alive, "rows_held": alive}

    def update(self, ids, gradients):
        for id_ in {id_ for id_ in ids if self.alive(id_, self.step)}:
            row, change = self.rows[id_], gradients[[other == id_ for other in ids]].sum(axis=0, dtype=np.float64)
            if self.optimizer == "rowwise_adagrad":
                row["square"] += (change**2).mean()
                change /= row["square"] ** 0.5 + 1e-8
            if self.optimizer == "adagrad":
                row["square"] += change**2
                change /= row["square"] ** 0.5 + 1e-8
            if self.optimizer == "adam":
                row["mean"], row["square"] = 0.9 * row["mean"] + 0.1 * change, 0.999 * row["square"] + 0.001 * change**2
                change = row["mean"] / (1 - 0.9**self.step) / ((row["square"] / (1 - 0.999**self.step)) ** 0.5 + 1e-8)
            row["weights"] = (row["weights"] - 0.1 * change).astype(self.dtype)


def saved_and_loaded(store, target):
    with tempfile.TemporaryDirectory() as folder:
        snapshots.save(store, Path(folder), "id")
        snapshots.load(target, Path(folder), "id", snapshots.describe(store))
    return target


ANY_ID = st.sampled_from(EXTREMES) | st.integers(0, 40)
ACTIONS = st.lists(
    st.tuples(st.sampled_from(["train"] * 4 + ["evaluate", "restore"]), st.lists(ANY_ID, max_size=8)),
    min_size=25,
    max_size=40,
)


def check_stream(device, actions, placement, prefetching, **table):
    def new_store(placement):
        return make_store(device, "a", waiting_rows=64 if table["admit_after"] > 1 else None, **placement, **table)

    store, model, rng = new_store(placement), Dictionary(**table), np.random.default_rng(0)
    upcoming = [ids for action, ids in actions if action == "train"]
    tolerance = {"fp16": 4e-3, "fp32": 1e-5}[table["dtype"]]
    for action, ids in actions:
        if action == "restore":
            store = saved_and_loaded(store, new_store(PLACEMENTS[len(ids) % 3]))
        elif action == "evaluate":
            held = held_ids(store)
            ids = [id_ for id_ in ids if id_ in held or id_ not in model.rows]  # Not those that a prefetch evicted.
            actual = store.evaluate(request(store, [ids])).cpu()
            np.testing.assert_allclose(actual, model.read(ids, model.step + 1), atol=tolerance)
            assert held_ids(store) == held
        else:
            asked = request(store, [upcoming.pop(0)])
            if prefetching and not store.ahead:
                store.prefetch(asked)
            with recording_to(reports := Reports()):
                values = store.train(asked)
            counts = model.admit(ids, held_ids(store), in_flight=1 + prefetching)
            assert {name: reports.row[name] for name in counts} == counts
            np.testing.assert_allclose(values.detach().cpu(), model.read(ids, model.step), atol=tolerance)
            if prefetching and upcoming:  # Before the update, as in the pipeline.
                untouchable = {id_ for id_ in ids if model.alive(id_, model.step)}
                store.prefetch(request(store, [upcoming[0]]))
                store.synchronize()
                assert untouchable <= set(held_ids(store))
            gradients = rng.random((len(ids), 8), dtype=np.float32) + 0.1
            values.backward(torch.from_numpy(gradients).to(device))
            model.update(ids, gradients)


STREAMS = {
    "actions": ACTIONS,
    "placement": st.sampled_from(PLACEMENTS),
    "prefetching": st.booleans(),
    "rows": st.integers(16, 24),
    "optimizer": st.sampled_from(["sgd", "rowwise_adagrad", "adagrad", "adam"]),
    "eviction": st.sampled_from(POLICIES),
    "admit_after": st.sampled_from([1, 1, 3]),
    "dtype": st.sampled_from(["fp32", "fp16"]),
}


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries(STREAMS))
def test_a_store_agrees_with_a_dictionary(device, stream):
    check_stream(device, **stream)


def train(store, *batches):
    for ids in batches:
        values = store.train(request(store, [ids]))
        values.backward(torch.ones_like(values))
    store.synchronize()
    return values.detach().cpu()


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_an_evicted_id_comes_back_with_a_fresh_row_and_state(optimizer, placement, device):
    used, fresh = (make_store(device, "a", optimizer, rows=16, **placement) for _ in range(2))
    train(used, [-5], [-5], range(16))
    train(fresh, [], [], [])
    assert np.array_equal(train(used, [-5])[0], first_row(-5))
    train(fresh, [-5])
    assert torch.equal(train(used, [-5]), train(fresh, [-5]))


@pytest.mark.parametrize(
    ("eviction", "victim"), [(Recency(), 1), (Frequency(half_life=100), 2), (Frequency(half_life=0.1), 1)]
)
def test_each_policy_picks_its_victim(eviction, victim, device):
    store = make_store(device, "a", rows=3, eviction=eviction)
    train(store, [1] * 9, [2], [3, 3], [4])
    assert set(held_ids(store)) == {1, 2, 3, 4} - {victim}


def test_an_expired_row_goes_before_a_live_one_however_common_it_was(device):
    store = make_store(device, "a", rows=4, eviction=Frequency(ttl=2))
    train(store, [1, 2, 3] * 50, [], [], [10], [11], [12])
    assert {10, 11, 12} < set(held_ids(store))


def test_a_prefetched_batch_that_is_dropped_protects_no_rows(device):
    store = make_store(device, "a", rows=8, placement="cached", cache_rows=8, eviction=TimeToLive(9))
    train(store, [], range(4))
    store.prefetch(request(store, [range(4, 8)]))
    store.end_epoch()
    store.prefetch(request(store, [range(8, 12)]))
    with recording_to(reports := Reports()):
        train(store, range(8, 12))
    assert set(held_ids(store)) == {*range(4), *range(8, 12)}
    assert reports.row["evictions"] == 4
    assert reports.row["rows_held"] == 8


def test_a_policy_of_ones_own(device):
    class Newest(Eviction):
        def score(self, previous, sightings, step):
            return torch.where(previous.isinf(), -step, previous)

    store = make_store(device, "a", rows=3, eviction=Newest())
    train(store, [1], [2], [3], [3, 2], [4], [5])
    assert set(held_ids(store)) == {1, 2, 5}


@pytest.mark.parametrize("eviction", [Recency(), Frequency()])
def test_a_large_table_keeps_its_common_ids(eviction, device):
    store, common = make_store(device, "a", rows=4096, eviction=eviction), range(-500, 0)
    for start in range(0, 20_000, 1000):
        train(store, common, *(range(first, first + 250) for first in range(start, start + 1000, 250)))
        assert set(common) <= set(held_ids(store))
    assert sum(0 <= id_ < 15_000 for id_ in held_ids(store)) < 40


@pytest.mark.parametrize("stride", [1, 2**32, -1024])
def test_nothing_is_evicted_until_the_table_is_full(stride, device):
    store, ids = make_store(device, "a", rows=50_000), np.arange(50_000) * stride
    train(store, *np.split(ids, 10))
    assert held_ids(store) == ids.tolist()


def test_prefill_gives_the_rows_that_first_sight_would(device):
    store = make_store(device, "ab", rows=20, prefill=15, placement="cached", cache_rows=4)
    rows = store.evaluate(request(store, [[0, 14, 15], [3]])).cpu()
    assert np.array_equal(rows, [first_row(0), first_row(14), np.zeros(8), first_row(3, "b")])


def test_hits_and_bytes_are_counted_exactly(device):
    store, rows = make_store(device, "a", rows=100, placement="cached", cache_rows=4), []
    for ids in ([1, 1, 2], [1, 2, 3, 4], [5, 6, 1], [1, 2, 3, 4]):
        with recording_to(reports := Reports()):
            train(store, ids)
        rows.append([reports.row[name] for name in ("cache_hits", "cache_misses", "bytes_moved")])
    # A record is 64 bytes. New ids are made in the cache; the last batch evicts two rows, and fetches two.
    assert rows == [[0, 2, 0], [2, 2, 0], [1, 2, 2 * 64], [2, 2, 4 * 64]]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_empty_bags_and_an_empty_batch(placement, device):
    store = make_store(device, "ab", rows=16, **placement)
    sums = store.train(request(store, [[], [7, 7]], [[0, 0], [0, 2]]))
    assert np.array_equal(sums.detach().cpu().view(4, 8), [*np.zeros((3, 8)), 2 * first_row(7, "b")])
    for lengths, shape in [([[0, 0], [0, 0]], (2, 16)), ([[], []], (0, 16)), (None, (0, 8))]:
        for look_up in (store.evaluate, store.train):
            values = look_up(request(store, [[], []], lengths))
            assert torch.equal(values.cpu(), torch.zeros(shape))
        values.backward(torch.ones_like(values))
    store.synchronize()


@pytest.mark.parametrize(
    ("table", "ids", "message"),
    [
        ({"rows": 8}, range(9), "9 distinct rows of table 'a'.*model.tables.t.rows"),
        ({"rows": 99, "placement": "cached", "cache_rows": 8}, range(9), "model.tables.t.cache_rows"),
        ({"rows": 80, "placement": "cached", "cache_share": 0.1}, range(9), "model.tables.t.cache_share"),
        ({"rows": 99, "admit_after": 2, "waiting_rows": 8}, range(9), "model.tables.t.waiting_rows"),
        ({"rows": 99, "dynamic": False, "placement": "host"}, [99], "id outside the 99 rows"),
        ({"rows": 99, "dynamic": False, "placement": "host"}, [-1], "model.tables.t.dynamic"),
    ],
)
def test_what_does_not_fit_raises_by_the_next_step_and_before_a_checkpoint(table, ids, message, device, tmp_path):
    for go_on in (
        lambda store: store.train(request(store, [[0]])),
        lambda store: snapshots.save(store, tmp_path / "x", "id"),
    ):
        store = make_store(device, "a", **table)
        with pytest.raises(UsageError, match=message):  # noqa: PT012
            store.train(request(store, [ids]))
            go_on(store)
    assert not (tmp_path / "x").exists()


@pytest.mark.gpu
def test_under_prefetch_the_host_runs_two_steps_ahead_and_still_raises_by_the_next():
    store = make_store("cuda", "a", rows=99, placement="cached", cache_rows=16)
    fitting, too_many = request(store, [range(4)]), request(store, [range(32)])

    def step(batch, next_batch):
        store.train(batch)
        with torch.cuda.stream(torch.cuda.Stream()):  # As the pipeline does.
            store.prefetch(next_batch)

    for _ in range(3):  # Loading a kernel would wait for the device.
        step(fitting, fitting)
    torch.cuda._sleep(4 * 10**9)
    first_done = torch.cuda.current_stream().record_event()
    step(fitting, fitting)
    store.train(fitting)
    assert not first_done.query()

    store.prefetch(too_many)
    with pytest.raises(UsageError, match="32 distinct rows"):  # noqa: PT012
        step(too_many, fitting)
        store.train(fitting)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (1, 4)])
def test_a_full_table_loads_whole_on_other_ranks(before, after, dynamic, tmp_path):
    policies = {"eviction": Frequency(), "admit_after": 2, "waiting_rows": 1000} if dynamic else {}
    table = {"rows": 101, "dynamic": dynamic, "placement": "cached", "cache_rows": 100, **policies}

    def contents(stores):
        found = {}
        for store in stores:
            store.placement.flush()
            records = store.placement.home.records[:, :9].tolist()
            if not dynamic:
                ids = store.ownership.static_ids(torch.arange(len(records))).tolist()
                found |= {id_: record for id_, record in zip(ids, records, strict=True) if id_ < 101}
                continue
            entries = store.directory.id_map.entries(0)
            assert (store.ownership.owner_of(entries.keys, dynamic) == store.ownership.rank).all()
            columns = [column.tolist() for column in entries]
            found |= {id_: rest for id_, *rest in zip(*columns, records, strict=False)}
            admission = store.directory.admission
            keys = admission.id_map.entries(0).keys.tolist()
            found |= {("waiting", id_): seen for id_, seen in zip(keys, admission.seen.tolist(), strict=False)}
        return found

    old, new = (
        [make_store(tables="a", ownership=RowOwnership(range(ranks), rank), **table) for rank in range(ranks)]
        for ranks in (before, after)
    )
    batches = torch.randint(300 if dynamic else 101, (40, 40), generator=torch.Generator().manual_seed(0))
    for store in old:
        train(store, *(ids[store.ownership.owner_of(ids, dynamic) == store.ownership.rank] for ids in batches))
        snapshots.save(store, tmp_path, "id")
    for store in new:
        snapshots.load(store, tmp_path, "id", snapshots.describe(old[0]))
    assert sum(isinstance(key, int) for key in contents(old)) >= 101
    assert contents(new) == contents(old)


def test_a_snapshot_is_refused_by_a_table_that_would_lose_or_misread_it():
    store = make_store(tables="a", rows=16)
    train(store, range(12))
    assert held_ids(saved_and_loaded(store, make_store(tables="a", rows=12))) == list(range(12))
    with pytest.raises(UsageError, match=r"12 ids for the 11 rows.*Raise model.tables.t.rows"):
        saved_and_loaded(store, make_store(tables="a", rows=11))
    for change in ({"optimizer": "sgd"}, {"dtype": "fp16"}, {"eviction": Frequency()}, {"dynamic": False}):
        with pytest.raises(UsageError, match="was saved as 8 × fp32, rowwise_adagrad, Recency"):
            saved_and_loaded(store, make_store(tables="a", rows=16, placement="host", **change))


def test_a_damaged_or_misplaced_file_is_refused(tmp_path):
    store = make_store(rows=500, prefill=500)
    snapshots.save(store, tmp_path, "id")
    first, second = sorted(tmp_path.glob("*.pt"))
    sound, middle = first.read_bytes(), first.stat().st_size * 2 // 3
    for content, save_id, message in [
        (sound, "another", "from another checkpoint"),
        (second.read_bytes(), "id", "table or rank"),
        (sound[:middle], "id", "missing or damaged"),
        (sound[:middle] + bytes(64) + sound[middle + 64 :], "id", "checksum is wrong"),
    ]:
        first.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            snapshots.load(store, tmp_path, save_id, snapshots.describe(store))
