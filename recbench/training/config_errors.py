"""Boils jsonargparse's nested errors down to the key, the cause and the nearest valid key."""

import re
from collections.abc import Iterator
from pkgutil import resolve_name

from jsonargparse import ArgumentParser

from recbench.data import RecData
from recbench.embeddings import Eviction
from recbench.errors import UsageError, suggest
from recbench.kernels import Attention
from recbench.training.module import RecModule

_UNKNOWN_KEY = re.compile(
    r"Option '(?P<key>[^']*)' is not accepted"
    r"|(?:Group '(?P<group>[^']*)'|Subcommand '\w+') does not accept option '(?P<member>[^']*)'"
    r"|nrecognized arguments: --(?P<flag>[^=\s]+)"
)
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\w+)$")


def explain_config_error(error: BaseException, parser: ArgumentParser) -> str:
    causes = list(_causes(error))
    if ours := next((cause for cause in causes if isinstance(cause, UsageError)), None):
        return str(ours)
    message = str(error)
    # The innermost error that jsonargparse itself chose to show.
    cause = next(str(cause) for cause in reversed(causes) if str(cause).partition("\n")[0] in message)
    path = re.findall(r'Parser key "([^"]+)"', message)

    if unknown := _UNKNOWN_KEY.search(message):
        key = ".".join(filter(None, unknown.groups()))
        if owners := re.findall(r"given class_path '([\w.]+)'", message[: unknown.start()]):
            parser = ArgumentParser()
            parser.add_class_arguments(resolve_name(owners[-1]), fail_untyped=False)
        valid = {action.dest for action in parser._actions if not action.dest.endswith("help")}
        place = f" under {'.'.join(path)}" if path else ""
        return f"Unknown key {key!r}{place}. {suggest(key, valid)}"
    if unknown := _UNKNOWN_CLASS.search(cause):
        names = [name for base in (RecModule, RecData, Attention, Eviction) for name in _concrete_subclasses(base)]
        cause = f"There is no class {unknown[1]!r}. {suggest(unknown[1], names)} Give your own by its import path."
    if "Union subtypes" in cause:
        cause = _telling_branch(cause)
    if "argument after ** must be a mapping" in cause:
        cause = "A group of settings was given one value. Name the setting within it, as in tensor_parallel.size=2."
    cause = re.sub(r"<class '([\w.]+)'>", r"\1", cause).replace("typing.Literal", "choice of ")
    return f"{'.'.join(path)}: {cause}" if path else cause


def _telling_branch(union_error: str) -> str:
    """Of the reasons why each type of a union refused a value, the last that is more than a mismatch of types."""
    reasons = re.findall(r"^\s*- (.*)", union_error, re.MULTILINE) or [union_error]
    telling = [each for each in reasons if not re.match(r"Expected a <class '(NoneType|str)'>|Does not validate", each)]
    return (telling or reasons)[-1]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _concrete_subclasses(base: type[object]) -> Iterator[str]:
    for subclass in base.__subclasses__():
        if not getattr(subclass, "__abstractmethods__", None):
            yield subclass.__name__
        yield from _concrete_subclasses(subclass)
