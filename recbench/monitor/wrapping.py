"""Watches another library's function for a while, where it offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def wrapping(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, a class's or a module's function is `around`, which is given the real one before the arguments."""
    real, inherited = getattr(owner, name), name not in vars(owner)

    @wraps(real, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        delattr(owner, name) if inherited else setattr(owner, name, real)
