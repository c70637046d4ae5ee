"""`recbench bisect`."""

from argparse import Namespace
from dataclasses import replace

from recbench.cli.run import Terminal
from recbench.cli.terminal import log, results, text
from recbench.errors import UsageError, require_at_least, require_threshold
from recbench.runner.bisect import CommitRange, bisect, short
from recbench.runner.experiment import find, load
from recbench.runner.resolve import Options
from recbench.supervisor.cluster import Cluster


def main(args: Namespace) -> int:
    if cluster := Cluster.detect():
        raise UsageError(f"`recbench bisect` starts its own ranks, on one machine. Run it without {cluster.launcher}.")
    experiment = load(find(args.experiment))
    require_at_least(2, **{"--repeats": args.repeats})
    require_threshold("--threshold", args.threshold)
    if args.threshold is not None:
        experiment = replace(experiment, threshold=args.threshold)
    commits = CommitRange(args.repo, args.good, args.bad)
    options = Options(args.size, args.set, args.data, args.profile)
    name, suspects, trials = bisect(experiment, args.variant, options, commits, args.repeats, Terminal())

    console, first = results(), suspects[0]
    if len(suspects) > 1:
        console.print("Skipped commits hide the first slow one. It is one of:")
        console.print(*(text(f"  {commits.describe(commit)}") for commit in suspects), sep="\n")
        return 1
    console.print(text(f"The first slow commit is {commits.describe(first)}", "bold"), soft_wrap=True)
    console.print(f"Against the good commit: {trials[first].result}")
    log.print(text(f"For the cause: recbench explain {name}/{short(first)} --against {name}/{short(commits.good)}"))
    return 0
