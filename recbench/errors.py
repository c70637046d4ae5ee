"""Mistakes that the user can fix. The command line prints them without a traceback and exits with 2."""

import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches


class UsageError(ValueError):
    """The message names the cause and the fix."""


def say(words: object) -> None:
    """For what goes wrong where nothing can be raised."""
    with suppress(OSError):  # The terminal may have gone with the training process.
        print(f"recbench: {words}", file=sys.stderr, flush=True)


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that points to the nearest valid word, or lists them all."""
    choices = sorted(valid)
    if nearest := get_close_matches(word, choices, n=1) or get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def pip_command(*arguments: str) -> str:
    """For the user to run. It names the interpreter, as a bare `pip` may be another environment's."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def require_threshold(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < 1:
        raise UsageError(f"{name} is a share from 0 to below 1, such as 0.05 for 5%, not {value}.")


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse any setting below `minimum`. None stands for a default, and passes."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise UsageError(f"{name} must be at least {minimum}, not {value}.")
