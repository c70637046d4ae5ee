"""`recbench describe`."""

import json
import warnings
from argparse import Namespace
from pathlib import Path

from rich.table import Table

from recbench.cli.terminal import log, plain_table, results, text
from recbench.data.files import ClickColumns, Clicks, ColumnsError, Histories, InteractionColumns, read_any
from recbench.data.workloads.distribution import Distribution
from recbench.data.workloads.fitting import TOP_PERCENTS
from recbench.data.workloads.summary import ClicksSummary, Fit, HistoriesSummary, Summary, summarise, synthetic_config
from recbench.errors import UsageError
from recbench.runner.config import SUFFIXES

_MAX_SCALE = 10**6
_LABELS = {"p10": "P10", "p50": "median", "p90": "P90", "p99": "P99", "distinct": "distinct ids"}
_LABELS |= {f"top_{percent}_percent_share": f"top {percent}%" for percent in TOP_PERCENTS}


def main(args: Namespace) -> int:
    path, target = args.path.expanduser(), args.write_config and args.write_config.expanduser()
    _check_options(target, args.scale)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log.print(text(f"Warning: {message}"))
        summary = summarise(_read(path, args))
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


def _read(path: Path, args: Namespace) -> Histories | Clicks:
    try:
        return read_any(path, _columns(args))
    except ColumnsError as error:
        raise UsageError(f"{error} Here, the keys of data.columns are flags: see `recbench describe -h`.") from None


def _columns(args: Namespace) -> InteractionColumns | ClickColumns | None:
    interactions = InteractionColumns(_column(args.user), _column(args.item), _column(args.time), args.time_format)
    clicks = ClickColumns(args.label, _names(args.dense), _names(args.categorical))
    given = {"interactions": interactions != InteractionColumns(), "clicks": clicks != ClickColumns()}
    kinds = {kind for kind, named in given.items() if named or kind == args.kind}
    if len(kinds) > 1:
        raise UsageError(
            "--user, --item and --time are for interactions, and --label, --dense and --categorical for clicks. "
            "Give those of one kind."
        )
    return clicks if "clicks" in kinds else interactions if kinds else None


def _column(given: str | None) -> int | str | None:
    return int(given) if given and given.isascii() and given.isdigit() else given


def _names(listed: str | None) -> tuple[str, ...] | None:
    return None if listed is None else tuple(filter(None, map(str.strip, listed.split(","))))


def _write(target: Path, config: str) -> None:
    try:
        target.write_text(config)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Check --write-config.") from None


def _print_histories(summary: HistoriesSummary) -> None:
    console, lengths, items = results(), summary.lengths, summary.items
    counts = f"{summary.rows:,} rows, {summary.users:,} users, {summary.skew.distinct:,} items"
    console.print(text(f"{counts}. Read as: {summary.layout}."))
    console.print(f"\nItems for each user. Fit: {_law(lengths.law)}")
    console.print(_beside_fit(lengths))
    console.print(f"Kolmogorov-Smirnov distance: {lengths.reproduced['ks_distance']:.3f}")
    console.print(f"\nThe share of rows on the commonest items. Fit: {_law(items.law)}")
    console.print(_beside_fit(items))


def _beside_fit(fit: Fit) -> Table:
    table = _table("", *(_LABELS.get(name, name) for name in fit.source))
    table.add_row("log", *(_figure(name, fit.source) for name in fit.source))
    table.add_row("fit", *(_figure(name, fit.reproduced) for name in fit.source))
    return table


def _print_clicks(summary: ClicksSummary) -> None:
    console, dense = results(), summary.missing_shares
    counts = f"{summary.rows:,} rows, {summary.clicks:,} clicks ({summary.clicks / summary.rows:.1%})"
    columns = f"{len(dense)} dense and {len(summary.features)} categorical columns"
    console.print(text(f"{counts}, {columns}. Read as: {summary.layout}."))
    if missing := [f"{name} {share:.1%}" for name, share in dense.items() if share]:
        console.print(text(f"Missing dense values: {', '.join(missing)}."))
    shown = ("distinct", "top_1_percent_share", "top_10_percent_share")
    table = _table("column", *(heading for name in shown for heading in (_LABELS[name], "fit")))
    table.add_column("distribution")
    for column, fit in summary.features.items():
        figures = (_figure(name, side) for name in shown for side in (fit.source, fit.reproduced))
        table.add_row(text(column), *figures, _law(fit.law))
    console.print("\nThe share of rows on each column's commonest ids:", table)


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
