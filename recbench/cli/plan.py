"""`recbench plan`."""

import json
import warnings
from argparse import Namespace
from collections import defaultdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from recbench.cli.terminal import log, plain_table, results, text
from recbench.errors import UsageError, require_at_least
from recbench.install.builds import check_builds
from recbench.runner.config import Config, as_file
from recbench.runner.experiment import Resources, find, load
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resolve import GivenMachine, Options, resolve_one

if TYPE_CHECKING:
    from recbench.planning.forecast import PlannedCluster

_MOST_GPUS = 4096
_ON_THIS_MACHINE = {"trainer": {"accelerator": "cpu", "devices": 1, "num_nodes": 1}, "record": False}
_MEMORY = {"tables": "Tables", "optimizer": "Optimizer", "dense": "Dense", "lookups": "Lookups"}
_MEMORY |= {"activations": "Activations", "hbm": "GPU in all", "host": "Host tables"}
_TRAFFIC = {"ids": "ids", "rows": "rows and their gradients", "gradients": "replicated weights' gradients"}
_TRAFFIC |= {"layers": "tensor and context parallelism", "balancer": "the balancer, between hosts"}
_RANKS_SHOWN = 8


def main(args: Namespace) -> int:
    per_node = _gpus_per_node(args)
    experiment = load(find(args.experiment))
    options = Options(args.size, args.set, args.data, fixed=_ON_THIS_MACHINE)
    machine = GivenMachine(Resources(args.gpus, on_gpu=True, has_fp8=lambda: True))
    resolved = resolve_one(experiment, args.variant, options, machine)
    variant, config = resolved.variants[0].name, resolved.variants[0].config
    for warning in resolved.warnings:
        log.print(text(f"Warning: {warning}"))
    if resolved.variants[0].env != PythonEnv():
        log.print("The variant's python and env are not used: it is planned with this build.")
    check_builds()
    from recbench.planning.forecast import PlannedCluster

    try:
        with warnings.catch_warnings(record=True) as caught:
            plan = _forecast(config, PlannedCluster(args.gpus, per_node, args.gpu_memory, args.host_memory))
    except UsageError as error:
        raise UsageError(f"{experiment.name}, variant {variant}: {error}") from None
    for message in dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning):
        log.print(text(f"Warning: {message}"))
    if args.json:
        print(json.dumps({"experiment": experiment.name, "variant": variant} | plan, indent=2))
    else:
        _print(f"{experiment.name}, variant {variant}", plan)
    return 0


def _gpus_per_node(args: Namespace) -> int:
    require_at_least(1, **{"--gpus": args.gpus, "--gpus-per-node": args.gpus_per_node})
    if args.gpus > _MOST_GPUS:
        raise UsageError(f"--gpus must be at most {_MOST_GPUS:,}, not {args.gpus:,}.")
    for flag, gib in {"--gpu-memory": args.gpu_memory, "--host-memory": args.host_memory}.items():
        if not 1e-3 <= gib <= 1e6:
            raise UsageError(f"{flag} is in GiB, from 0.001 to a million, not {gib:g}.")
    per_node = min(args.gpus, args.gpus_per_node)
    if args.gpus % per_node:
        choices = ", ".join(str(size) for size in range(1, args.gpus + 1) if args.gpus % size == 0)
        raise UsageError(f"{args.gpus} GPUs do not fill nodes of {per_node}. Choose --gpus-per-node from: {choices}.")
    return per_node


def _forecast(config: Config, cluster: "PlannedCluster") -> dict[str, Any]:
    from recbench.planning.forecast import Forecast, build_unchecked

    with as_file(config) as file:
        return Forecast(*build_unchecked(file), cluster).describe()


def _print(title: str, plan: dict[str, Any]) -> None:
    console, cluster, imbalance = results(), plan["cluster"], plan["imbalance"]
    nodes, mesh = cluster["gpus"] // cluster["gpus_per_node"], plan["mesh"]
    console.print(text(f"{title}: every figure is an estimate", "bold"))
    console.print(
        f"{cluster['gpus']} GPU(s) of {cluster['gpu_gib']:g} GiB in {nodes} node(s) of {cluster['host_gib']:g} GiB, as "
        f"data {mesh['data']} × context {mesh['context']} × tensor {mesh['tensor']}. "
        f"Batches of {plan['batch_size']:,} a rank.\n"
    )
    _print_table("Tables", ["Table", "Sharding", "Kernel", "Ranks", "GPU GiB", "Host GiB"], _table_rows(plan), 3)
    _print_table("Peak memory of a rank, GiB", ["Ranks", *_MEMORY.values()], _memory_rows(plan), 1)
    sent = [[_TRAFFIC[name], f"{mib:,.1f}"] for name, mib in plan["sent_mib"].items()]
    _print_table("Sent by a rank in a step", ["For", "MiB"], sent, 1)
    console.print(
        f"The heaviest rank has {imbalance['expected']:.2f}× the mean FLOPs ({imbalance['unbalanced']:.2f}× without "
        f"the balancer, and {imbalance['balanced']:.2f}× with it). Loads are from {plan['loads_from']}."
    )
    largest = plan["largest_batch"]
    limit = f"The largest batch that would fit is about {largest:,} a rank." if largest else "No batch would fit."
    verdict = "It fits." if plan["fits"] else f"It does not fit. {plan['problem']}"
    console.print(text(f"{verdict} {limit}", "bold green" if plan["fits"] else "bold red"))


def _table_rows(plan: dict[str, Any]) -> list[list[str]]:
    sizes = ("hbm_gib", "host_gib")
    return [
        [each["name"], each["sharding"], each["kernel"], _spans(each["ranks"]), *(f"{each[key]:,.2f}" for key in sizes)]
        for each in plan["tables"]
    ]


def _memory_rows(plan: dict[str, Any]) -> list[list[str]]:
    """Ranks with the same figures share a row. Of many rows, the fullest and the emptiest are shown."""
    alike = defaultdict(list)
    for rank in sorted(plan["ranks"], key=lambda rank: -rank["hbm_gib"]):
        alike[tuple(f"{rank[f'{part}_gib']:,.2f}" for part in _MEMORY)].append(rank["rank"])
    rows = [[_spans(sorted(ranks)), *figures] for figures, ranks in alike.items()]
    if len(rows) > _RANKS_SHOWN:
        between = sum(map(len, list(alike.values())[_RANKS_SHOWN - 2 : -1]))
        rows[_RANKS_SHOWN - 2 : -1] = [[f"({between} more)"]]
    return rows


def _spans(ranks: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return " ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _print_table(title: str, headers: list[str], rows: list[list[str]], first_number: int) -> None:
    table = plain_table()
    for at, header in enumerate(headers):
        table.add_column(header, justify="right" if at >= first_number else "left", overflow="fold", max_width=32)
    for row in rows:
        table.add_row(*map(text, row))
    results().print(text(title, "bold"))
    results().print(table, "")
