"""Selecting a commit's runs, and fetching no more of a store than a command needs."""

import os
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy
from made_up import HOSTILE, Shelf, as_json, at, call, commits, git, rows, taking
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param
from serving import MlflowServer

from recbench import load_runs, load_steps
from recbench.analysis.selection import by_variant, select, select_study
from recbench.errors import UsageError
from recbench.runner.resume import _latest_study
from recbench.tracking import catalog as catalog_module
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.search import MlflowSearch, Query, SqlSearch, newest_first

AWKWARD = [
    HOSTILE,
    "it's",
    "its",
    "it_s",
    "it%s",
    "IT'S",
    'say "x"',
    "back\\",
    "back\\\\",
    "a\nb",
    "a\n'",
    "größe 模型",
    "%",
    "'",
]


def ids(typed):
    return [run.id for run in select(Catalog(tracking_uri()), typed).runs]


def test_a_commit_is_named_by_its_hash_or_as_git_names_it(capsys):
    shelf, (old, middle, new) = Shelf(), commits(3)
    git("tag", "v1", old)
    git("branch", "team/fix@2", middle)
    made = {
        commit: [shelf.add("base", rows(ms, seed=n), tags=at(commit)) for n in (1, 2)]
        for commit, ms in ((old, 10), (new, 20))
    }
    made[middle] = [shelf.add("base", rows(), tags=at(middle[:9]))]
    for commit, revisions in {
        old: [old, old[:4], old[:8].upper(), "v1", "HEAD~2"],
        middle: ["team/fix@2", "main^"],
        new: ["@"],
    }.items():
        for revision in revisions:
            assert ids(f"study/base@{revision}") == made[commit]
    assert set(load_steps("base@v1")["run_id"]) == set(made[old])
    (found,) = as_json(capsys, "compare", "study/base@v1", f"base@{new}")["comparisons"]
    assert (found["baseline"], found["candidate"]) == ("base@v1", f"base@{new[:7]}")
    assert found["ratio"] == pytest.approx(2)

    literal = shelf.add("base@v1", rows())
    assert ids("study/base@v1") == ids("base@v1") == [literal]
    shelf.experiment = "other"
    shelf.add("base", rows(), tags=at(new))
    with pytest.raises(UsageError, match=r"ambiguous(?s:.*)other/base@HEAD"):
        ids("base@HEAD")
    with pytest.raises(
        UsageError, match=f"no run of the commit {old[:7]} .v1.. Its latest are:\n  other/base@{new[:7]}"
    ):
        ids("other/base@v1")
    with pytest.raises(UsageError, match=r"Cannot tell which commit '--all' is\. The repository in .* no such commit"):
        ids("study/base@--all")


def test_a_commits_runs_are_those_of_its_own_code_on_one_machine():
    shelf, commit, twin = Shelf(), "abcd1" + "0" * 35, "abcd2" + "0" * 35
    shelf.add("base", rows(), tags=at(commit, hardware__gpu="A100"))
    clean = shelf.add("base", rows(), tags=at(commit, hardware__gpu="H100"))
    shelf.add("base", rows(), tags=at(commit, dirty=True, hardware__gpu="H100"))
    dirty = shelf.add("base", rows(), tags=at(twin, dirty=True))
    found = select(Catalog(tracking_uri()), "study/base@abcd1")
    assert [run.id for run in found.runs] == [clean]
    assert found.remarks == [
        "1 run(s) of base@abcd1 are left out, as their hardware differs (gpu: A100 and H100).",
        "1 run(s) of base@abcd1 are left out, as their tree had uncommitted changes.",
    ]
    for revision, message in {
        "abcd": f"ambiguous(?s:.*){twin}",
        "abcd2": f"uncommitted(?s:.*){dirty}",
        "HEAD": "in no git repository",
    }.items():
        with pytest.raises(UsageError, match=message):
            ids(f"study/base@{revision}")


def test_a_trial_with_other_settings_is_no_repeat_of_its_commit():
    shelf, commit = Shelf(), "abcd" + "0" * 36
    made = [shelf.add("base", rows(), tags=at(commit), params={"width": width}) for width in "3311"]
    found = select(Catalog(tracking_uri()), "study/base@abcd")
    assert [run.id for run in found.runs] == made[2:]
    assert found.remarks == ["2 run(s) of base@abcd are left out, as their settings are not its latest run's."]


def test_the_other_side_of_against_is_a_variant_of_its_own():
    shelf, (base,) = Shelf(), commits(1)
    made = {}
    for position, name in enumerate(["a", "b"]):
        study = {"recbench__invocation": "first", "recbench__position": str(position)}
        made[name] = shelf.add(name, rows(), tags=at(base, dirty=True, **study))
        made[f"{name}@{base[:7]}"] = shelf.add(name, rows(), tags=at(base, recbench__against=base, **study))
    catalog = Catalog(tracking_uri())
    for variants in (select_study(catalog, "study"), by_variant(catalog.study("study", "first"))):
        assert [each.name for each in variants] == [f"a@{base[:7]}", "a", f"b@{base[:7]}", "b"]
        assert not variants[0].remarks
        assert all([run.id for run in each.runs] == ids(f"study/{each.name}") == [made[each.name]] for each in variants)
    shelf.add("gone", rows(), tags=at(base, recbench__against=base))
    with pytest.raises(UsageError, match="only the runs that --against made"):
        ids("study/gone")


def check_that_names_stay_text():
    client = (shelf := Shelf()).store.client
    experiment = shelf.store.experiment_id("study")
    made = {
        name: client.create_run(experiment, n, {"recbench.invocation": name}, name).info.run_id
        for n, name in enumerate(AWKWARD, 1)
    }
    client.delete_run(client.create_run(experiment, run_name="its").info.run_id)
    catalog = Catalog(tracking_uri())
    for name, run_id in made.items():
        assert (
            [run.id for run in catalog.runs("study", name)]
            == [run.id for run in catalog.study("study", name)]
            == [run_id]
        )
    assert catalog.names("study") == AWKWARD[::-1]
    assert ids(f"study/{HOSTILE}") == ids(made[HOSTILE][:8]) == [made[HOSTILE]]
    for unknown in ("x' or name like '%", "it", "a\0b", os.fsdecode(b"it\xffs")):
        with pytest.raises(UsageError, match="There is no run"):
            ids(f"study/{unknown}")


def test_names_stay_text_in_sqlite():
    check_that_names_stay_text()


def test_names_stay_text_in_a_file_store(tmp_path):
    os.environ |= {"MLFLOW_TRACKING_URI": (tmp_path / "files").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    check_that_names_stay_text()


@pytest.mark.slow
def test_names_stay_text_through_a_server(tmp_path, empty_store):
    (server := MlflowServer(tmp_path / "mlruns")).start()
    try:
        os.environ["MLFLOW_TRACKING_URI"] = server.uri
        check_that_names_stay_text()
    finally:
        server.kill()


def test_sql_reads_what_mlflow_reads():
    shelf = Shelf()
    values = {"step_ms.mean": 1.5, "nan": float("nan"), "infinite": float("inf")}
    for status in ("FINISHED", "FAILED", "RUNNING"):
        run_id = shelf.add("base", status=status, tags={"empty": "", "ü": "'"}, params={"a": "1"}, metrics=values)
    shelf.store.client.log_batch(run_id, [Metric("step_ms.mean", 2.5, 1, 1)], [Param("b", "")])
    shelf.store.client.update_run(run_id, name="renamed")
    query = Query(shelf.store.experiment_id("study"))

    def read(search):
        runs = newest_first(search, query, first_page=1)
        return [(*run[:-1], {name: str(value) for name, value in run.metrics.items()}) for run in runs]

    assert read(SqlSearch(tracking_uri())) == read(MlflowSearch(shelf.store.client))
    assert len(read(SqlSearch(tracking_uri()))) == 3


def test_an_older_server_is_not_asked_for_the_absence_of_a_tag():
    class Older(MlflowClient):
        def search_runs(self, experiments, filter_string, **settings):
            if "IS NULL" in filter_string:
                raise MlflowException.invalid_parameter_value("Invalid clause(s) in filter string")
            return super().search_runs(experiments, filter_string, **settings)

    shelf = Shelf()
    plain, _ = shelf.add("base"), shelf.add("base", tags={"mark": "1"})
    query = Query(shelf.store.experiment_id("study"), tags={"mark": False})
    assert [run.id for run in newest_first(MlflowSearch(Older(tracking_uri())), query, first_page=1)] == [plain]


@contextmanager
def counting_rows():
    """Those that SQLite hands to MLflow, or to recbench."""
    fetched = []

    def count(connection, *_):
        connection.row_factory = lambda _, row: fetched.append(row) or row

    sqlalchemy.event.listen(sqlalchemy.Pool, "checkout", count)
    try:
        yield fetched
    finally:
        sqlalchemy.event.remove(sqlalchemy.Pool, "checkout", count)


@pytest.mark.parametrize("as_a_server", [False, True])
def test_no_command_fetches_more_rows_from_a_larger_store(as_a_server, monkeypatch, capsys):
    if as_a_server:  # Which runs these very searches on its own database.
        monkeypatch.setattr(catalog_module, "search_of", MlflowSearch)
    shelf, (old, new) = Shelf(), commits(2)
    for invocation, commit in (("first", old), ("second", new)):
        shelf.study({"base": taking(10), "other": taking(10)}, repeats=1, invocation=invocation, tags={})
        last = shelf.add("own", rows(), tags=at(commit))
    client, experiment = shelf.store.client, shelf.store.experiment_id("study")

    def unknown():
        with suppress(UsageError):
            return pytest.fail(str(ids("study/bsae")))

    commands = {
        "compare": lambda: call(capsys, "compare", "study~1"),
        "explain": lambda: call(capsys, "explain", "base", "--against=study/base~1"),
        "run": lambda: Catalog(tracking_uri()).study("study", "second"),
        "resume": lambda: _latest_study(tracking_uri(), "study"),
        "commit": lambda: load_runs("study/own@HEAD~1"),
        "prefix": lambda: load_steps(last[:8]),
        "unknown": unknown,
    }
    counts = []
    for added in (range(12), range(12, 36)):
        for n in added:
            client.create_run(experiment, 100 - n, at(f"{n:040}", recbench__invocation=f"old{n}"), "base")
        counts.append({})
        for name, command in commands.items():
            with counting_rows() as fetched:
                command()
            counts[-1][name] = len(fetched)
    assert counts[1] == counts[0]
    assert all(counts[0].values())
    with counting_rows() as fetched:
        assert len(load_runs("study")) == 42
    assert len(fetched) > max(counts[0].values())
