"""From an experiment and a command's options to what will run. `run`, `bisect`, `plan` and the rest all start here."""

import glob
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from recbench.errors import UsageError
from recbench.records import Skip, StudyTag
from recbench.runner.command import Command, has_gpu
from recbench.runner.config import SUFFIXES, Config, merge, parse_settings, read_data_config
from recbench.runner.experiment import Experiment, Resources, Size
from recbench.runner.forkserver_client import PythonEnv

_STEPS_PROFILED = 5


@dataclass(frozen=True)
class Options:
    """What the commands share: `--size`, `--set`, `--data` and `--profile`."""

    size: Size | None = None
    settings: list[str] = field(default_factory=list)
    data: str | None = None
    profile: bool = False
    fixed: Config = field(default_factory=dict)
    """The command's own overrides, which come last."""

    def layers(self, for_command: bool = False) -> list[Config]:
        layers: list[Config] = [{"perf.profile_steps": _STEPS_PROFILED}] if self.profile else []
        layers += parse_settings(self.settings, for_command)
        if self.data is not None:
            path = Path(self.data).expanduser().absolute()  # So that the run's config.yaml works from anywhere.
            if not names_files(str(path)):
                raise UsageError(f"The data file {path} does not exist. Check DATA or --data.")
            if path.suffix in SUFFIXES:
                layers.insert(0, read_data_config(path))  # Below --set, which can then change its batch size.
            else:
                layers.append({"data.path": str(path)})
        return [*layers, self.fixed]


def names_files(path: str) -> bool:
    return Path(path).exists() or bool(glob.glob(path, recursive=True))  # noqa: PTH207  Path's takes no absolute one.


class Machine(Protocol):
    """Where the variants would run."""

    def size(self, env: PythonEnv, asked: Size | None) -> Size: ...
    def resources(self, env: PythonEnv, config: Config) -> Resources: ...


@dataclass(frozen=True)
class GivenMachine:
    """One that need not be asked, because it is planned for, or is this very process."""

    given: Resources

    def size(self, env: PythonEnv, asked: Size | None) -> Size:
        return asked or ("full" if self.given.on_gpu else "small")

    def resources(self, env: PythonEnv, config: Config) -> Resources:
        return self.given


@dataclass(frozen=True)
class _CommandsMachine:
    """A command starts its own ranks. Asking for a GPU takes an import of torch, so that is done only if it matters."""

    experiment: Experiment

    def size(self, env: PythonEnv, asked: Size | None) -> Size:
        return asked or ("small" if self.experiment.has_sizes and not has_gpu(env) else "full")

    def resources(self, env: PythonEnv, config: Config) -> Resources:
        if any(each.needs.ranks * each.needs.ranks_multiple_of > 1 for each in self.experiment.variants.values()):
            raise UsageError("A command starts its own ranks, so its variants cannot need any. Keep only needs.gpu.")
        if any(each.needs.fp8 for each in self.experiment.variants.values()):
            raise UsageError("A command chooses its own GPU, so its variants cannot need FP8. Keep only needs.gpu.")
        return Resources(1, has_gpu(env))


@dataclass(frozen=True)
class ResolvedVariant:
    name: str
    env: PythonEnv
    config: Config
    """What `recbench fit --config` takes, or what the command is made from."""
    tags: dict[str, str]
    """For its runs, with what it chose of its environment, so that `compare` can list that."""
    command: Command | None = None
    run_name: str | None = None
    """If its runs do not take its own name."""


@dataclass(frozen=True)
class Resolved:
    size: Size
    variants: list[ResolvedVariant]
    """Those that can run. There is at least one."""
    skipped: list[Skip]
    warnings: list[str]


def resolve(experiment: Experiment, names: list[str], options: Options, machine: Machine) -> Resolved:
    """`names` are from `experiment.select`."""
    if experiment.has_command:
        if isinstance(machine, GivenMachine):
            raise UsageError(f"{experiment.name} has a `command`, which only `run` and `bisect` take.")
        machine = _CommandsMachine(experiment)
    layers = options.layers(experiment.has_command)
    with _naming(experiment, names[0]):
        first_env = PythonEnv.take_from(experiment.config(names[0], options.size or "full", layers))
    size = machine.size(first_env, options.size)
    experiment = experiment.without_unrunnable(
        names, size, layers, lambda config: machine.resources(PythonEnv.take_from(config), config)
    )
    running = [name for name in names if name not in experiment.skipped]
    if not running:
        reason = experiment.skipped[names[0]]
        raise UsageError(f"{experiment.name}, variant {names[0]} {reason}. Choose another --variant.")

    variants: list[ResolvedVariant] = []
    skipped = []
    for name in names:
        nearest = (ancestor for ancestor in experiment.ancestors(name) if ancestor in running)
        extends = next(nearest, experiment.variants[name].extends)
        if name in running:
            config = experiment.config(name, size, layers)
            with _naming(experiment, name):
                env = PythonEnv.take_from(config)
                command = Command.of(config) if experiment.has_command else None
            tags = _tags(env, size, experiment.threshold, extends, command)
            variants.append(ResolvedVariant(name, env, config, tags, command))
        else:
            skipped.append(Skip(name, experiment.skipped[name], extends, len(variants)))
    warnings = [
        f"{name} {reason}, so the variants that extend it run without its overrides."
        for name, reason in experiment.skipped.items()
        if name not in names and size in experiment.variants[name].needs.sizes
    ]
    commands = [variant.command for variant in variants if variant.command]
    warnings += [
        f"The command has no {{{key}}}, so that setting is only recorded, and changes nothing."
        for key in dict.fromkeys(key for command in commands for key in command.unused)
        if all(key in command.unused for command in commands if key in command.params)
    ]
    return Resolved(size, variants, skipped, warnings)


def resolve_one(experiment: Experiment, name: str | None, options: Options, machine: Machine) -> Resolved:
    """That variant, or else the first."""
    return resolve(experiment, experiment.select([name] if name else None)[:1], options, machine)


def for_launcher(experiment: Experiment) -> Experiment:
    """The small size's count of devices stands in for a machine's GPUs. A launcher has said how many there are."""
    if "devices" not in merge(experiment.small).get("trainer", {}):
        return experiment
    return replace(experiment, small=experiment.small | {"trainer.devices": "auto"})


@contextmanager
def _naming(experiment: Experiment, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{experiment.name}, variant {name}: {error}") from None


def _tags(env: PythonEnv, size: Size, threshold: float, extends: str | None, command: Command | None) -> dict[str, str]:
    tags = {f"env.{name}": value for name, value in env.shown_variables().items()}
    tags |= {StudyTag.SIZE: size, StudyTag.THRESHOLD: str(threshold)}
    optional = {
        "env.python": env.python,
        StudyTag.EXTENDS: extends,
        "command": command and shlex.join(command.template),
    }
    return tags | {key: value for key, value in optional.items() if value}
