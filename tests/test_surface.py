"""What release fc96edb made public, as listed in samples/fc96edb, still works. Anything may be added to it.

This file passes unchanged on that release. So it uses only released names, and none of the other tests' helpers.
"""

import argparse
import dataclasses
import gc
import inspect
import io
import json
import pkgutil
import re
import runpy
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from mlflow import MlflowClient

from recbench.cli.main import build_parser, main

ROOT = Path(__file__).parents[1]
SAMPLES = Path(__file__).parent / "samples" / "fc96edb"
PYTHON, COMMANDS, CONFIGS, RECORDS = (
    yaml.safe_load((SAMPLES / f"{name}.yaml").read_text()) for name in ("python", "commands", "configs", "records")
)
UNSUMMARIZED_COLUMNS = {"rank", "step", "warmup", "traced", "end_time", "loss"}
STATISTICS = ("mean", "p50", "p90", "max")


def recbench(*arguments, status=0):
    """Runs the command in this process, and undoes what it sets. Returns its output, or its errors if it fails."""
    out, err = io.StringIO(), io.StringIO()
    handler, thresholds = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    with (
        patch.multiple(sys, argv=["recbench", *map(str, arguments)], path=list(sys.path)),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            returned = main()
        except SystemExit as leaving:
            returned = leaving.code or 0
        finally:
            signal.signal(signal.SIGTERM, handler)
            gc.set_threshold(*thresholds)
    assert returned == status, err.getvalue()
    return (err if status else out).getvalue()


def losses(released, current, path=""):
    """A line for each part of `released` that `current` lacks or has changed. Mappings may have gained keys."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            yield from losses(value, current[key], f"{path}/{key}") if key in current else [f"{path}/{key} is gone"]
    elif isinstance(released, list) and isinstance(current, set):
        yield from (f"{path} has lost {name}" for name in released if name not in current)
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, pair in enumerate(zip(released, current, strict=True)):
            yield from losses(*pair, f"{path}/{index}")
    elif path.endswith("/class_path"):
        if pkgutil.resolve_name(released) is not pkgutil.resolve_name(current):
            yield f"{path} was {released}, and is another class, {current}"
    elif released != current:
        yield f"{path} was {released!r}, and is {current!r}"


def assert_kept(released, current):
    lost = list(losses(released, current))
    assert not lost, "\n".join(lost)


# Python


def shown(default):
    """A dataclass shows only the fields that differ from its defaults, so that it may gain others."""
    if not dataclasses.is_dataclass(default):
        return repr(default)
    values = {field: getattr(default, field.name) for field in dataclasses.fields(default)}
    changed = [f"{field.name}={shown(value)}" for field, value in values.items() if value != field.default]
    return f"{type(default).__name__}({', '.join(changed)})"


def parameters_of(function):
    """As in a `def`, under `positional` and `others`."""
    parameters = {"positional": [], "others": []}
    for parameter in inspect.signature(function).parameters.values():
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        text += "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        text += " /" if parameter.kind is parameter.POSITIONAL_ONLY else ""
        parameters["positional" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else "others"].append(text)
    return parameters


@pytest.mark.parametrize("name", PYTHON["names"])
def test_a_name_can_be_imported(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", PYTHON["signatures"])
def test_a_signature_has_gained_only_optional_parameters(name):
    released = {"positional": [], "others": []} | PYTHON["signatures"][name]
    current = parameters_of(pkgutil.resolve_name(name))

    assert current["positional"][: len(released["positional"])] == released["positional"]
    assert set(released["others"]) <= set(current["others"])
    added = {*current["positional"], *current["others"]} - {*released["positional"], *released["others"]}
    assert [each for each in added if "=" not in each and not each.startswith("*")] == []


@pytest.mark.parametrize("name", PYTHON["abstract methods"])
def test_a_subclass_need_write_no_more_methods(name):
    assert pkgutil.resolve_name(name).__abstractmethods__ <= set(PYTHON["abstract methods"][name])


# Command lines


def arguments_of(parser):
    """Each flag under its name, and each positional argument under its place, from 1."""
    arguments = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        facts = {
            "default": str(action.default) if isinstance(action.default, Path) else action.default,
            "choices": set(action.choices or ()),
            "nargs": action.nargs,
            "number": action.type.__name__ if action.type in (int, float) else None,
            "repeatable": isinstance(action, argparse._AppendAction),
            "required": action.required and action.nargs != "*",  # Python's versions differ on `*`.
        }
        arguments |= dict.fromkeys(action.option_strings or [positionals.index(action) + 1], facts)
    return arguments


def assert_arguments_kept(released, parser):
    current = arguments_of(parser)
    expected = {name: {"default": None, "nargs": None, "number": None} | facts for name, facts in released.items()}
    for facts in expected.values():
        if facts["default"] == "varies":  # With the machine.
            del facts["default"]
    assert_kept(expected, current)
    required = {name for name, facts in current.items() if facts["required"]}
    assert required <= {name for name, facts in released.items() if facts.get("required")}


def commands_of(parser):
    return next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))


def parser_of(program):
    """The one whose help `python -m MODULE --help` or `python FILE --help` prints."""
    with (
        patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        patch.multiple(sys, argv=[program, "--help"], path=list(sys.path)),
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        monkeypatch.delitem(sys.modules, program, raising=False)  # As in a new interpreter.
        run, target = (runpy.run_path, str(ROOT / program)) if program.endswith(".py") else (runpy.run_module, program)
        with pytest.raises(SystemExit, match=r"^0$"):
            run(target, run_name="__main__")
    return print_help.call_args.args[0]


@pytest.mark.parametrize("command", COMMANDS["commands"])
def test_a_command_keeps_its_arguments(command):
    assert_arguments_kept(COMMANDS["commands"][command], commands_of(build_parser())[command])


def test_the_package_runs_as_the_command():
    assert set(COMMANDS["commands"]) <= set(commands_of(parser_of("recbench")))


@pytest.mark.parametrize("program", COMMANDS["programs"])
def test_a_program_keeps_its_arguments(program):
    assert_arguments_kept(COMMANDS["programs"][program], parser_of(program))


def test_the_makefile_keeps_its_targets_and_variables():
    text = (ROOT / "Makefile").read_text()
    targets, variables = re.findall(r"^([\w-]+):(?!=)", text, re.MULTILINE), re.findall(r"\$[({](\w+)", text)
    assert_kept(COMMANDS["make"], {"targets": set(targets), "variables": set(variables)})


def shipped_experiments():
    listed = [line.split()[0] for line in recbench("list").splitlines()]
    files = {name: yaml.safe_load((ROOT / "experiments" / f"{name}.yaml").read_text()) for name in listed}
    return {name: {"variants": set(file.get("variants", ())), "grid": file.get("grid")} for name, file in files.items()}


def test_the_shipped_experiments_keep_their_variants():
    assert_kept(COMMANDS["experiments"], shipped_experiments())


# Configs and variables


def printed_config(command, given):
    Path("given.yaml").write_text(yaml.safe_dump(given))
    return yaml.safe_load(recbench(command, "--config", "given.yaml", "--print_config"))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_keeps_its_classes_keys_and_defaults(name):
    case = CONFIGS[name]
    assert_kept(case["printed"], printed_config(case["command"], case["given"]))


def failed_fit(*flags):
    """What a small `fit` says when it is refused."""
    base = yaml.safe_load((SAMPLES / "experiments" / "training.yaml").read_text())["base"]
    Path("fit.yaml").write_text(yaml.safe_dump({key: base[key] for key in ("trainer", "model", "data")}))
    return recbench("fit", "--config", "fit.yaml", *flags, status=2)


@pytest.mark.parametrize("variable", ["RECBENCH_NODE_TIMEOUT", "RECBENCH_UPLOAD_TIMEOUT"])
def test_a_timeout_is_read_from_its_variable(variable, monkeypatch):
    monkeypatch.setenv(variable, "soon")
    write_logs()
    assert variable in failed_fit()


def test_a_download_follows_its_variables(tmp_path, monkeypatch):
    mirror = (tmp_path / "mirror").as_uri()
    monkeypatch.setenv("RECBENCH_MOVIELENS_URL", mirror)
    monkeypatch.setenv("RECBENCH_OFFLINE", "1")
    monkeypatch.setenv("RECBENCH_CACHE_DIR", str(tmp_path / "cache"))

    message = failed_fit("--data.path=null", "--data.download=movielens-100k")

    assert f"{mirror}/ml-100k.zip" in message
    assert "RECBENCH_OFFLINE" in message
    assert str(tmp_path / "cache" / "downloads" / "ml-100k.zip") in message


# What is recorded and printed


def write_logs():
    events = [
        f"{user},{(7 * user + at * at) % 50},{1_000_000 + at}" for user in range(32) for at in range(5 + user % 7)
    ]
    Path("interactions.csv").write_text("\n".join(["user,item,timestamp", *events, ""]))
    samples = [f"{line % 2},{line / 7},city{line * line % 23}" for line in range(200)]
    Path("clicks.csv").write_text("\n".join(["label,I1,C1", *samples, ""]))


def keys_of(content, path="."):
    """The keys of the objects at each path of a JSON document. Paths are written as for jq."""
    keys = {}
    if isinstance(content, dict):
        keys[path] = set(content)
        parts = [keys_of(value, f"{path.removesuffix('.')}.{key}") for key, value in content.items()]
    else:
        parts = [keys_of(value, f"{path}[]") for value in content] if isinstance(content, list) else []
    for part in parts:
        for inner, names in part.items():
            keys[inner] = keys.get(inner, set()) | names
    return keys


def printed_names(command):
    output = recbench(*command.split())
    return output.splitlines()[0].split(",") if "--csv" in command else keys_of(json.loads(output))


def names_in(client, run):
    folder = Path(client.download_artifacts(run.info.run_id, ""))
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    names = {"metrics": set(run.data.metrics), "tags": set(run.data.tags), "artifacts": set(files)}
    if "steps.parquet" in files:
        schema = pq.read_schema(files["steps.parquet"])
        names |= {"columns": set(schema.names), "metadata": {key.decode() for key in schema.metadata}}
    json_files = (name for name in files if name.endswith(".json"))
    return names | {name: keys_of(json.loads(files[name].read_text())) for name in json_files}


def recorded_names(experiment, status=0):
    """Runs one of the sample experiments, and reads each run's names back with MLflow's own client."""
    write_logs()
    file = SAMPLES / "experiments" / f"{experiment}.yaml"
    recbench("run", file, "--size", "small", "--set", f"python={sys.executable}", status=status)
    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return {run.info.run_name: names_in(client, run) for run in runs}


def summaries_of(columns):
    """The metrics that MLflow gets for these columns."""
    summarized = [column for column in columns if column not in UNSUMMARIZED_COLUMNS]
    return [name for each in summarized for name in (f"step/{each}", *(f"{each}.{how}" for how in STATISTICS))]


@pytest.mark.parametrize(
    "experiment",
    ["training", pytest.param("parts", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_a_study_keeps_the_names_that_it_records_and_prints(experiment):
    released = RECORDS["studies"][experiment]

    recorded = recorded_names(experiment, released.get("exit status", 0))

    assert_kept(released["runs"], recorded)
    summaries = {run: {"metrics": summaries_of(names.get("columns", []))} for run, names in released["runs"].items()}
    assert_kept(summaries, recorded)
    if "on an H100" in released and re.search("H[12]00(?!.*MIG)", torch.cuda.get_device_name()):
        assert_kept(released["on an H100"], recorded)
    for command, names in released.get("commands", {}).items():
        printed = printed_names(command)
        # A CSV file may be read by position, so new columns go at its end.
        assert_kept({command: names}, {command: printed[: len(names)] if "--csv" in command else printed})


@pytest.mark.parametrize(
    "command",
    [pytest.param(each, marks=[pytest.mark.slow] if each.startswith("plan") else []) for each in RECORDS["commands"]],
)
def test_a_command_keeps_its_json_keys(command):
    write_logs()
    assert_kept(RECORDS["commands"][command], printed_names(command))
