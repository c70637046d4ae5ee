"""What a variant needs in order to run, and whether it has that here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

from recbench.errors import UsageError, suggest

Size = Literal["small", "full"]

_KEYS = ("gpu", "ranks", "ranks_multiple_of")


class Resources(NamedTuple):
    """What a config would get on this machine."""

    ranks: int
    on_gpu: bool


@dataclass(frozen=True)
class Needs:
    sizes: tuple[Size, ...] = get_args(Size)
    gpu: bool = False
    ranks: int = 1
    ranks_multiple_of: int = 1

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
            if key not in _KEYS:
                raise UsageError(f"Unknown key {key!r} under {name}.needs. {suggest(key, _KEYS)}")
            if key == "gpu" and type(value) is not bool:
                raise UsageError(f"{name}.needs.gpu must be true or false, not {value!r}. For a number, use `ranks`.")
            if key != "gpu" and (type(value) is not int or value < 1):
                raise UsageError(f"{name}.needs.{key} must be a whole number of at least 1, not {value!r}.")
        return cls(tuple(sizes), **needs)

    def unmet(self, size: Size, resources: Callable[[], Resources]) -> str | None:
        """Why the variant cannot run, to follow its name. `resources` takes a process, so it is asked last."""
        if size not in self.sizes:
            return f"has no {size} size"
        if self == Needs(self.sizes):
            return None
        ranks, on_gpu = resources()
        if self.gpu and not on_gpu:
            return "needs a GPU, and would run on the CPU"
        if ranks < self.ranks:
            return f"needs at least {self.ranks} ranks, and would have {ranks}"
        if ranks % self.ranks_multiple_of:
            return f"needs a multiple of {self.ranks_multiple_of} ranks, and would have {ranks}"
        return None
