"""`recbench bisect`."""

import tempfile
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from recbench.analysis.output import tables
from recbench.cli.running import overrides, prepare, with_progress
from recbench.cli.terminal import log, results, text
from recbench.errors import UsageError, require_at_least, require_threshold
from recbench.runner.bisect import BisectClone, Bisection, CommitRange, Job, Trial, short
from recbench.runner.experiment import Experiment, Size, find, load
from recbench.runner.forkserver_client import ForkServer
from recbench.runner.study import Study, study_tags
from recbench.supervisor.cluster import Cluster
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.store import MlflowStore

_LEAST_DEFAULT_REPEATS = 3


def main(args: Namespace) -> int:
    if cluster := Cluster.detect():
        raise UsageError(f"`recbench bisect` starts its own ranks, on one machine. Run it without {cluster.launcher}.")
    experiment = load(find(args.experiment))
    require_at_least(2, **{"--repeats": args.repeats})
    require_threshold("--threshold", args.threshold)
    span = CommitRange(args.repo, args.good, args.bad)
    job, name = _job(experiment, args), f"{experiment.name}-bisect"
    catalog = Catalog(MlflowStore(tracking_uri()).uri)

    outside = [] if Path.cwd().is_relative_to(span.root) else [Path.cwd()]
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder, Study(name, outside) as study:
        scratch = BisectClone(span, Path(folder))
        log.print(f"{len(scratch.suspects())} commit(s) after {short(span.good)}. Each is run in turns with that one.")
        trials = []
        for trial in Bisection(span, scratch, study, catalog, job, with_progress).trials():
            trials.append(trial)
            log.print(text(f"{short(trial.commit)}: {trial.mark}. {_result(trial)}"))
        suspects = scratch.suspects()

    if trials[0].mark != "bad":
        state = "is not shown to be slower than the good one" if trials[0].judgement else "does not run"
        raise UsageError(f"The bad commit {state}, so there is nothing to find: {_result(trials[0])}")
    console = results()
    if len(suspects) > 1:
        console.print("Skipped commits hide the first slow one. It is one of:")
        console.print(*(text(f"  {span.describe(commit)}") for commit in suspects), sep="\n")
        return 1
    console.print(text(f"The first slow commit is {span.describe(suspects[0])}", "bold"), soft_wrap=True)
    console.print(f"Against the good commit: {_result(next(each for each in trials if each.commit == suspects[0]))}")
    log.print(text(f"For the cause: recbench explain {name}/{short(suspects[0])} --against {name}/{short(span.good)}"))
    return 0


def _job(experiment: Experiment, args: Namespace) -> Job:
    variant, layers = experiment.select(args.variant and [args.variant])[0], overrides(args)
    with closing(ForkServer(prepare(experiment, variant, args.size or "full", layers)[0], [])) as server:
        size: Size = args.size or ("full" if server.has_gpu() else "small")
        experiment = experiment.fitted([variant], size, layers, server.resources)
    experiment.require(variant)
    build, config = prepare(experiment, variant, size, layers)
    data = config.get("data")
    settings = data.get("init_args", {}) if isinstance(data, dict) else {}
    if isinstance(path := settings.get("path"), str) and Path(path).exists():
        settings["path"] = str(Path(path).absolute())  # The runs start in a worktree, which has no untracked data.
    threshold = experiment.threshold if args.threshold is None else args.threshold
    repeats = args.repeats or max(experiment.repeats, _LEAST_DEFAULT_REPEATS)
    return Job(build, config, study_tags(build, size, threshold), repeats, threshold)


def _result(trial: Trial) -> str:
    if trial.judgement is None:
        return trial.reason
    return f"{tables.change(trial.judgement)} ({tables.interval(trial.judgement)}), {trial.judgement.verdict}."
