"""Experiment files: finding them, checking them, and expanding them to one config a variant."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from recbench.errors import UsageError, require_threshold, suggest
from recbench.records import DEFAULT_THRESHOLD
from recbench.runner.config import SUFFIXES, Config, as_parsed, is_whole, merge, parse_as_typed, read_yaml

Size = Literal["small", "full"]
MAX_VARIANTS = 1000
MAX_ANCESTORS = 64
_NEEDS = ("gpu", "fp8", "ranks", "ranks_multiple_of")
_NOT_OVERRIDES = ("extends", "sizes", "needs")
_KEY_TYPES = {"description": str, "repeats": int, "threshold": float}
_KEY_TYPES |= {"base": dict, "small": dict, "variants": dict, "grid": dict}
_OF_A_COMMAND = ("command", "hang_timeout")
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number such as 0.05", dict: "a mapping of keys to values"}


class Resources(NamedTuple):
    """What a config would get on this machine."""

    ranks: int
    on_gpu: bool
    has_fp8: Callable[[], bool | None] = lambda: False
    """It takes another process. None is the answer of a build that is older than FP8."""


@dataclass(frozen=True)
class Needs:
    sizes: tuple[Size, ...] = get_args(Size)
    gpu: bool = False
    ranks: int = 1
    ranks_multiple_of: int = 1
    fp8: bool = False

    @classmethod
    def of(cls, variant: dict[str, Any], name: str) -> Self:
        """From a variant's keys `sizes` and `needs`."""
        sizes, needs = variant.get("sizes", list(get_args(Size))), variant.get("needs")
        if not isinstance(sizes, list) or not sizes or any(size not in get_args(Size) for size in sizes):
            raise UsageError(f"{name}.sizes must be a list of small, full or both, not {sizes!r}.")
        if needs is not None and not isinstance(needs, dict):
            raise UsageError(f"{name}.needs must be a mapping, such as {{ranks: 2}} or {{gpu: true}}, not {needs!r}.")
        dotted = {key.removeprefix("needs."): value for key, value in variant.items() if key.startswith("needs.")}
        needs = (needs or {}) | dotted
        for key, value in needs.items():
            if key not in _NEEDS:
                raise UsageError(f"Unknown key {key!r} under {name}.needs. {suggest(key, _NEEDS)}")
            if key == "gpu" and type(value) is not bool:
                raise UsageError(f"{name}.needs.gpu must be true or false, not {value!r}. For a number, use `ranks`.")
            if key == "fp8" and type(value) is not bool:
                raise UsageError(f"{name}.needs.fp8 must be true or false, not {value!r}.")
            if key.startswith("ranks") and (not is_whole(value) or value < 1):
                raise UsageError(f"{name}.needs.{key} must be a whole number of at least 1, not {value!r}.")
        return cls(tuple(sizes), **needs)

    def unmet(self, size: Size, resources: Callable[[], Resources]) -> str | None:
        """Why the variant cannot run, to follow its name. `resources` takes a process, so it is asked last."""
        if size not in self.sizes:
            return f"has no {size} size"
        if self == Needs(self.sizes):
            return None
        ranks, on_gpu, has_fp8 = resources()
        if (self.gpu or self.fp8) and not on_gpu:
            return "needs a GPU, and would run on the CPU"
        if self.fp8 and not (answer := has_fp8()):
            return (
                "needs a newer build, with FP8"
                if answer is None
                else "needs a GPU with FP8, which is Ada, Hopper or newer"
            )
        if ranks < self.ranks:
            return f"needs at least {self.ranks} ranks, and would have {ranks}"
        if ranks % self.ranks_multiple_of:
            return f"needs a multiple of {self.ranks_multiple_of} ranks, and would have {ranks}"
        return None


@dataclass(frozen=True)
class Variant:
    extends: str | None
    overrides: Config
    """Its own. Their `small` follows them at that size."""
    needs: Needs = field(default_factory=Needs)
    point: Config = field(default_factory=dict)
    """Of the grid."""


@dataclass(frozen=True)
class Experiment:
    name: str
    description: str
    repeats: int
    base: Config
    small: Config
    variants: dict[str, Variant]
    threshold: float = DEFAULT_THRESHOLD
    skipped: dict[str, str] = field(default_factory=dict)
    """The variants that `without_unrunnable` has found unable to run, and why."""

    @property
    def has_command(self) -> bool:
        """Whether it runs a script of the user's own, and not `recbench fit`."""
        return "command" in self.base

    @property
    def has_sizes(self) -> bool:
        sized = (each.overrides.get("small") or each.needs.sizes != get_args(Size) for each in self.variants.values())
        return bool(self.small) or any(sized)

    def select(self, names: list[str] | None) -> list[str]:
        for name in names or []:
            if name not in self.variants:
                raise UsageError(f"{self.name} has no variant {name!r}. {suggest(name, self.variants)}")
        return list(dict.fromkeys(names or self.variants))

    def config(self, variant: str, size: Size, overrides: list[Config]) -> Config:
        """What `recbench fit --config` takes, or a `command` and its settings; and any `python` and `env`."""
        sized = [self.base, self.small] if size == "small" else [self.base]
        lineage = [self.variants[name].overrides for name in (variant, *self.ancestors(variant))]
        for layer in [*reversed(lineage), self.variants[variant].point]:
            sized.append({key: value for key, value in layer.items() if key != "small"})
            sized += [layer["small"]] if size == "small" and layer.get("small") else []
        return merge(*sized, *overrides)

    def ancestors(self, variant: str) -> Iterator[str]:
        """Nearest first."""
        while parent := self.variants[variant].extends:
            yield (variant := parent)

    def without_unrunnable(
        self, variants: list[str], size: Size, overrides: list[Config], resources: Callable[[Config], Resources]
    ) -> Self:
        """With those skipped, of `variants` and their ancestors, that cannot run here.

        One that the machine cannot run loses its overrides, which its heirs could not run either. One that only
        lacks the size keeps them.
        """
        runnable = replace(self, variants=dict(self.variants), skipped={})
        oldest_first = (name for variant in variants for name in reversed([variant, *self.ancestors(variant)]))
        for name in dict.fromkeys(oldest_first):
            needs = self.variants[name].needs
            if reason := needs.unmet(size, partial(resources, runnable.config(name, size, overrides))):
                runnable.skipped[name] = reason
                if size in needs.sizes:
                    runnable.variants[name] = replace(self.variants[name], overrides={})
        return runnable


def available() -> dict[str, Path]:
    """The shipped experiments, and those under ./experiments, which win."""
    package = Path(__file__).parents[1]
    shipped = package / "experiments" if (package / "experiments").is_dir() else package.parent / "experiments"
    files = [path for folder in (shipped, Path("experiments")) for path in folder.glob("*") if path.suffix in SUFFIXES]
    return dict(sorted({path.stem: path for path in files}.items()))


def find(name_or_file: str) -> Path:
    known, path = available(), Path(name_or_file)
    if name_or_file in known:
        return known[name_or_file]
    if path.is_file() or path.suffix in SUFFIXES or len(path.parts) > 1:
        return path
    raise UsageError(f"There is no experiment {name_or_file!r}. {suggest(name_or_file, known)}")


def load(path: Path) -> Experiment:
    content = read_yaml(path, parse_as_typed)
    try:
        return _build(path.stem, content)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _build(name: str, content: Any) -> Experiment:
    if content is None:
        raise UsageError("The file is empty. It needs at least `base`, the config to run.")
    _require_type("an experiment", as_parsed(content), dict)
    for key, value in content.items():
        if key not in (*_KEY_TYPES, *_OF_A_COMMAND):
            raise UsageError(f"Unknown key {key!r}. {suggest(key, [*_KEY_TYPES, *_OF_A_COMMAND])}")
        if key in _KEY_TYPES and value is not None:
            _require_type(key, as_parsed(value), _KEY_TYPES[key])
    content = {key: value for key, value in content.items() if value is not None}
    if "command" in content:
        content["base"] = content.get("base", {}) | {key: content[key] for key in _OF_A_COMMAND if key in content}
        content |= {key: as_parsed(content[key]) for key in ("repeats", "threshold") if key in content}
    elif "hang_timeout" in content:
        raise UsageError("hang_timeout goes with a `command`. For recbench's models, set trainer.strategy.timeout.")
    else:
        content = as_parsed(content)
    if content.get("repeats", 1) < 1:
        raise UsageError(f"repeats must be at least 1, not {content['repeats']}.")
    require_threshold("threshold", content.get("threshold"))

    written = content.get("variants") or {}
    if len(written) > MAX_VARIANTS:
        raise UsageError(f"There are {len(written):,} variants, and the limit is {MAX_VARIANTS:,}. Split the file.")
    variants = {name: _variant(written, name) for name in written}
    for variant in variants:
        _check_lineage(variants, variant)
    if grid := content.get("grid"):
        variants = _cross(variants, grid)
    return Experiment(
        name,
        " ".join(content.get("description", "").split()),
        int(content.get("repeats", 1)),
        content.get("base", {}),
        content.get("small", {}),
        variants or {"base": Variant(None, {})},
        float(content.get("threshold", DEFAULT_THRESHOLD)),
    )


def _variant(written: Config, name: str) -> Variant:
    if not name.strip() or "," in name:
        raise UsageError(f"Rename the variant {name!r}: --variant takes names separated by commas.")
    overrides = {} if written[name] is None else written[name]
    _require_type(f"variants.{name}", overrides, dict)
    own = {key: value for key, value in overrides.items() if key not in _NOT_OVERRIDES and not key.startswith("needs.")}
    if own.get("small") is not None:
        _require_type(f"variants.{name}.small", own["small"], dict)
    needs = Needs.of(as_parsed(overrides), f"variants.{name}")
    if overrides.get("extends") is None:
        return Variant(None, own, needs)
    parent = str(overrides["extends"])
    if parent not in written:
        raise UsageError(f"Variant {name!r} extends {parent!r}, which does not exist. {suggest(parent, written)}")
    return Variant(parent, own, needs)


def _check_lineage(variants: dict[str, Variant], name: str) -> None:
    lineage = [name]
    while parent := variants[lineage[-1]].extends:
        if parent in lineage:
            raise UsageError(f"Variants extend each other in a circle: {' > '.join([*lineage, parent])}.")
        if len(lineage) > MAX_ANCESTORS:
            raise UsageError(f"Variant {name!r} extends a chain longer than the limit of {MAX_ANCESTORS} variants.")
        lineage.append(parent)


def _cross(variants: dict[str, Variant], grid: Config) -> dict[str, Variant]:
    """Each variant at each point of the grid, named like `variant+batch_size=64`."""
    for key, values in grid.items():
        if not isinstance(values, list) or not values or len(set(map(str, values))) < len(values):
            raise UsageError(f"grid.{key} must be a list of different values, not {str(values)[:80]}.")
    count = math.prod(map(len, grid.values()), start=len(variants) or 1)
    if count > MAX_VARIANTS:
        size = f"{count:,}" if count <= 10**12 else "over 10^12"
        raise UsageError(f"The grid makes {size} variants, and the limit is {MAX_VARIANTS:,}. Give it fewer values.")
    labels = [key.rpartition(".")[2] for key in grid]
    if len(set(labels)) < len(labels):
        labels = list(grid)

    crossed = {}
    for name, variant in (variants or {"": Variant(None, {})}).items():
        for point in itertools.product(*grid.values()):
            parts = [f"{label}={value}".replace(",", "") for label, value in zip(labels, point, strict=True)]
            parent = "+".join([variant.extends, *parts]) if variant.extends else None
            placed = replace(variant, extends=parent, point=dict(zip(grid, point, strict=True)))
            crossed["+".join(filter(None, [name, *parts]))] = placed
    return crossed


def _require_type(what: str, value: Any, expected: type) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float if expected is float else expected):
        raise UsageError(f"{what} must be {_TYPE_NAMES[expected]}, not {str(value)[:80]!r}.")
