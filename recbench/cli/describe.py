"""`recbench describe`."""

import json
import warnings
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from rich.table import Table

from recbench.cli.terminal import log, plain_table, results, text
from recbench.data.files import ClickColumns, Clicks, ColumnsError, Histories, InteractionColumns, read_any
from recbench.data.files.layouts import Format
from recbench.data.workloads.distribution import Distribution
from recbench.data.workloads.fitting import TOP_PERCENTS
from recbench.data.workloads.summary import ClicksSummary, Fit, HistoriesSummary, Summary, summarise, synthetic_config
from recbench.errors import UsageError, suggest
from recbench.runner.config import SUFFIXES

_MAX_SCALE = 10**6
_KINDS = {"interactions": InteractionColumns, "clicks": ClickColumns}
_LISTS = ("label", "positive", "user_features", "event_features", "dense", "categorical", "bags", "ignore", "keys")
_BY_POSITION = ("user", "item", "time", "label", "action", "user_features", "event_features")
_LABELS = {"p10": "P10", "p50": "median", "p90": "P90", "p99": "P99", "distinct": "distinct ids"}
_LABELS |= {f"top_{percent}_percent_share": f"top {percent}%" for percent in TOP_PERCENTS}


def main(args: Namespace) -> int:
    target = args.write_config and args.write_config.expanduser()
    _check_options(target, args.scale)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log.print(text(f"Warning: {message}"))
        summary = summarise(_read(args))
    if target:
        _write(target, synthetic_config(summary, args.scale or 1))
    if args.json:
        print(json.dumps(summary.as_json(), indent=2))
    elif isinstance(summary, HistoriesSummary):
        _print_histories(summary)
    else:
        _print_clicks(summary)
    _warn_of_misses(summary)
    if target:
        log.print(text(f"Wrote {target}. Give it to `recbench fit` as a further --config, or to `run` as --data."))
    return 0


def _check_options(target: Path | None, scale: float | None) -> None:
    if scale is not None and not target:
        raise UsageError("--scale sizes the synthetic config. Add --write-config FILE.")
    if scale is not None and not 0 < scale <= _MAX_SCALE:
        raise UsageError(f"--scale must be above 0 and at most {_MAX_SCALE:,}, not {scale:g}.")
    if target and target.exists() and target.suffix not in SUFFIXES:
        raise UsageError(f"{target} exists, and is not a config to overwrite. Give --write-config a .yaml file.")


def _read(args: Namespace) -> Histories | Clicks:
    if args.format not in (None, *get_args(Format)):
        raise UsageError(f"--format cannot be {args.format!r}. {suggest(args.format, get_args(Format))}")
    try:
        return read_any([args.path, *args.more], _columns(args), args.format)
    except ColumnsError as error:
        raise UsageError(f"{error} Here, the keys of data.columns are flags: see `recbench describe -h`.") from None


def _columns(args: Namespace) -> InteractionColumns | ClickColumns | None:
    """Each flag is a key of data.columns. --label is one of both kinds, and alone it means clicks."""
    given = {
        kind: {key.name: value for key in fields(columns) if (value := getattr(args, key.name)) is not None}
        for kind, columns in _KINDS.items()
    }
    reasons = {kind: f"--kind {kind}" for kind in _KINDS if kind == args.kind}
    reasons |= {kind: f"--{key.replace('_', '-')}" for kind, keys in given.items() for key in keys if key != "label"}
    if len(reasons) > 1:
        clash = "{interactions} is for interactions, and {clicks} for clicks. Give those of one kind."
        raise UsageError(clash.format(**reasons))
    if not reasons and args.label is None:
        return None
    kind = next(iter(reasons), "clicks")
    return _KINDS[kind](**{key: _setting(key, value, kind) for key, value in given[kind].items()})


def _setting(key: str, given: Any, kind: str) -> Any:
    def column(name: str) -> int | str:
        return int(name) if kind == "interactions" and key in _BY_POSITION and name.isdecimal() else name

    if key == "id_weights":
        pairs = [[name.strip() for name in pair.split("=")] for pair in _names(given)]
        if any(len(pair) != 2 for pair in pairs):
            raise UsageError(f"--id-weights takes a bag and its weights' column, as in seen=dwell, not {given!r}.")
        return dict(pairs)
    if key in _LISTS:
        return tuple(map(column, _names(given)))
    return column(given) if isinstance(given, str) else given


def _names(listed: str) -> list[str]:
    return list(filter(None, map(str.strip, listed.split(","))))


def _write(target: Path, config: str) -> None:
    try:
        target.write_text(config)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Check --write-config.") from None


def _print_histories(summary: HistoriesSummary) -> None:
    console = results()
    console.print(f"{summary.rows:,} rows, {summary.users:,} users, {summary.item_count:,} items.", end=" ")
    _print_account(summary)
    _print_lengths("Items for each user", summary.lengths)
    console.print(f"\nThe share of rows on the commonest items. Fit: {_law(summary.items.law)}")
    console.print(_beside_fit(summary.items))
    _print_skews(summary.features)


def _print_account(summary: Summary) -> None:
    for line in summary.account.splitlines():
        results().print(text(line), soft_wrap=True)
    if len(summary.positives) > isinstance(summary, ClicksSummary):  # The clicks of a single label are counted above.
        shares = (f"{task} {count:,} ({count / summary.rows:.1%})" for task, count in summary.positives.items())
        results().print(text(f"Positive labels: {', '.join(shares)}."))


def _print_lengths(title: str, lengths: Fit) -> None:
    console = results()
    console.print()
    console.print(text(f"{title}. Fit: {_law(lengths.law)}"))
    console.print(_beside_fit(lengths))
    console.print(f"Kolmogorov-Smirnov distance: {lengths.reproduced['ks_distance']:.3f}")


def _beside_fit(fit: Fit) -> Table:
    table = _table("", *(_LABELS.get(name, name) for name in fit.source))
    table.add_row("log", *(_figure(name, fit.source) for name in fit.source))
    table.add_row("fit", *(_figure(name, fit.reproduced) for name in fit.source))
    return table


def _print_clicks(summary: ClicksSummary) -> None:
    console, dense = results(), summary.missing_shares
    counts = f"{summary.rows:,} rows, {summary.clicks:,} clicks ({summary.clicks / summary.rows:.1%})"
    columns = f"{len(dense)} dense and {len(summary.features)} categorical columns"
    bags = {0: "", 1: ", 1 bag"}.get(len(summary.bags), f", {len(summary.bags)} bags")
    console.print(f"{counts}, {columns}{bags}.", end=" ", soft_wrap=True)
    _print_account(summary)
    if missing := [f"{name} {share:.1%}" for name, share in dense.items() if share]:
        console.print(text(f"Missing dense values: {', '.join(missing)}."))
    _print_skews(summary.features | {name: bag.ids for name, bag in summary.bags.items() if bag.ids})
    for name, bag in summary.bags.items():
        _print_lengths(f"Ids in each bag of {name}", bag.lengths)


def _print_skews(fits: dict[str, Fit]) -> None:
    if not fits:
        return
    shown = ("distinct", "top_1_percent_share", "top_10_percent_share")
    table = _table("column", *(heading for name in shown for heading in (_LABELS[name], "fit")))
    table.add_column("distribution")
    for column, fit in fits.items():
        figures = (_figure(name, side) for name in shown for side in (fit.source, fit.reproduced))
        table.add_row(text(column), *figures, _law(fit.law))
    results().print("\nThe share of rows on each column's commonest ids:", table)


def _table(first: str, *figures: str) -> Table:
    table = plain_table()
    table.add_column(first)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _figure(name: str, figures: dict[str, float]) -> str:
    return f"{figures[name]:.1%}" if name.endswith("share") else f"{figures[name]:,.1f}".removesuffix(".0")


def _law(law: Distribution) -> str:
    settings = {name: getattr(law, name) for name in ("exponent", "shift", "median", "sigma")}
    details = [f"{name} {round(value, 2):,}" for name, value in settings.items() if value is not None]
    details += ["clamped"] if law.tail == "clamp" else []
    details += [f"{len(law.cumulative)} points"] if law.cumulative else []
    return ", ".join([f"{law.family} on {law.min:,} to {law.max:,}", *details])


def _warn_of_misses(summary: Summary) -> None:
    for name, fit in summary.fits().items():
        for figure in fit.misses():
            figures = f"{_figure(figure, fit.reproduced)} against the log's {_figure(figure, fit.source)}"
            log.print(text(f"Warning: no fit reproduces the {_LABELS[figure]} of {name}: {figures}."))
