"""Which columns of a table play which part."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InteractionColumns:
    """Names from the file's header. A column that is not named is found by its common names."""

    user: str | None = None
    item: str | None = None
    time: str | None = None


@dataclass(frozen=True)
class ClickColumns:
    """Names from the file's header. Columns that are not named are found by their common names, or by type."""

    label: str | None = None
    dense: tuple[str, ...] | None = None
    categorical: tuple[str, ...] | None = None
