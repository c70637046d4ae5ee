from pathlib import Path

import pytest
import yaml
from helpers import recbench
from hypothesis import given
from hypothesis import strategies as st

from recbench.errors import UsageError
from recbench.runner import experiment
from recbench.runner.config import check_flags, parse_settings, parse_yaml


def doubling(first, template, levels=30):
    """Each level holds the one before twice."""
    later = (f"a{level + 1}: &a{level + 1} " + template.replace("@", f"*a{level}") for level in range(levels))
    return "{" + ", ".join([f"a0: &a0 {first}", *later]) + "}"


def chain(length):
    return "variants:\n  v0: {}\n" + "".join(f"  v{n + 1}: {{extends: v{n}}}\n" for n in range(length))


def grid(*sizes):
    return yaml.safe_dump({"grid": {f"k{number}": list(range(size)) for number, size in enumerate(sizes)}})


def load(text):
    Path("mine.yaml").write_text(text)
    return experiment.load(Path("mine.yaml"))


BEYOND_LIMITS = {
    "lists": ("[" * 5000 + "]" * 5000, "limit of 32 levels"),
    "mappings": ("{a: " * 33 + "1" + "}" * 33, "limit of 32 levels"),
    "dots": ("{" + "a." * 400 + "a: 1}", "limit of 32 levels"),
    "nested aliases": (doubling("1", "[@]", levels=40), "limit of 32 levels"),
    "many aliases": (doubling("1", "[@, @]"), "limit of 100,000 keys and values"),
    "merges": (doubling("{a: 1}", "{<<: [@, @]}"), "limit of 100,000 keys and values"),
    "long text": (doubling("x" * 9000, "[@, @]", levels=8), "limit of 1,048,576 characters"),
    "recursion": ("&loop [*loop]", r"\*loop is recursive"),
}


@pytest.mark.parametrize(("text", "message"), BEYOND_LIMITS.values(), ids=BEYOND_LIMITS)
def test_the_limits_hold_wherever_yaml_comes_in(text, message):
    with pytest.raises(UsageError, match=f"mine.yaml, line 2: .*{message}"):
        load(f"repeats: 1\nbase: {text}")
    with pytest.raises(UsageError, match=f"--set model.*{message}"):
        parse_settings([f"model={text}"])
    Path("outer").write_text("model: mine.yaml")
    for flags in (["--config", "mine.yaml"], ["--data=mine.yaml"], ["-c", "outer"], ["--model", text]):
        with pytest.raises(UsageError, match=message):
            check_flags(flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        (chain(65), "'v65' extends a chain longer than the limit of 64"),
        (chain(1000), "1,001 variants, and the limit is 1,000"),
        (grid(7, 11, 13), "grid makes 1,001 variants, and the limit is 1,000"),
        (grid(10, 10) + chain(10), "grid makes 1,100 variants"),
        (grid(*[10] * 40), r"grid makes over 10\^12 variants"),
        ("description: 2024-13-01", "line 1: '2024-13-01' is no valid timestamp"),
        ("repeats: " + "9" * 5000, "is no valid int"),
    ],
    ids=range(8),
)
def test_an_experiment_beyond_a_limit_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_a_key_of_too_many_dots_is_refused():
    with pytest.raises(UsageError, match="limit of 32 levels"):
        parse_settings(["a." * 5000 + "a=1"])
    with pytest.raises(UsageError, match="limit of 32 levels"):
        check_flags(["--" + "a." * 5000 + "a=1"])


def test_what_just_keeps_to_the_limits_is_taken():
    assert len(load(grid(10, 10, 10)).variants) == 1000
    assert len(list(load(chain(64)).ancestors("v64"))) == 64
    assert str(parse_yaml("{a: " * 32 + "1" + "}" * 32, "text")).count("a") == 32
    assert parse_yaml("{a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}", "text")["b"] == {"x": 1, "y": 3}
    check_flags(["--perf.run_name=*: [plain text", "--config", "missing.yaml", "--config", "a: " + "b" * 5000])


def depth(value):
    return max((1 + depth(part) for part in value), default=0) if isinstance(value, list) else 0


@given(st.recursive(st.integers(), st.lists, max_leaves=6), st.integers(26, 32))
def test_an_alias_is_as_deep_as_what_it_stands_for(shared, levels):
    text = f"[&shared {shared}, {'[' * levels}*shared{']' * levels}]"
    if depth(yaml.safe_load(text)) > 32:
        with pytest.raises(UsageError, match="32 levels"):
            parse_yaml(text, "text")
    else:
        assert parse_yaml(text, "text") == yaml.safe_load(text)


@pytest.mark.parametrize("command", ["fit", "validate", "test"])
def test_lightnings_commands_keep_to_the_limits(command):
    Path("config.yaml").write_text(doubling("1", "[@, @]"))
    _, message = recbench(command, "--config", "config.yaml", status=2)
    assert message.startswith("recbench: config.yaml, line 1: with any aliases expanded")
