"""Keeps a subclass from switching training off by overriding a hook without `super()`, and keeps hooks quick.

Lightning's own hooks are empty, so its users are used to leaving `super()` out. The work stays in the hooks all the
same, so that an override that does call `super()` decides when it happens.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property, wraps
from types import FunctionType
from typing import Any, TypeVar, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import DataHooks

from recbench.errors import UsageError

Hook = TypeVar("Hook", bound=Callable[..., Any])


def essential(hook: Hook) -> Hook:
    """Marks a hook that runs after any override that has not called it."""

    @wraps(hook)
    def counted(module: "KeepsHooks", *args: Any, **kwargs: Any) -> Any:
        module._hook_calls[hook.__name__] += 1
        return hook(module, *args, **kwargs)

    vars(counted).update(essential=True, kept=True)
    return cast(Hook, counted)


class KeepsHooks(LightningModule):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        for name, hook in {name: member for name, member in members if _is(member, "essential")}.items():
            if not _is(override := getattr(cls, name), "kept"):  # It may come from a mixin.
                setattr(cls, name, _followed_by(hook, override))

    @cached_property
    def _hook_calls(self) -> Counter[str]:
        return Counter()


def _is(member: object, mark: str) -> bool:
    return isinstance(member, FunctionType) and mark in vars(member)


def _followed_by(hook: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(override)
    def kept(module: KeepsHooks, *args: Any, **kwargs: Any) -> Any:
        calls = module._hook_calls[hook.__name__]
        result = override(module, *args, **kwargs)
        if module._hook_calls[hook.__name__] == calls:
            if hook.__name__ == "training_step":  # It was meant to replace the training, not to add to it.
                raise UsageError(
                    f"{type(module).__name__}.training_step must return super().training_step(batch, batch_idx), "
                    "which trains the batch. Compute the loss in your Model's forward."
                )
            hook(module, *args, **kwargs)
        return result

    vars(kept)["kept"] = True
    return kept


class QuickHooks(LightningModule):
    """Spares each step some of Lightning's work, which bounds one that replays from CUDA graphs."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this 35 times a step, which adds up under nn.Module's checks.
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if self._needs_no_transfer(batch) else super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._needs_no_transfer(batch):
            return batch
        return super()._apply_batch_transfer_handler(batch, *args, **kwargs)

    def _needs_no_transfer(self, batch: Any) -> bool:
        """In training, Lightning has only the step's number. Its own hooks would be slow to leave that as it is."""
        if not isinstance(batch, int):
            return False
        owners: tuple[type, ...] = type(self), type(getattr(self._trainer, "datamodule", None))
        return not any(map(_overrides_a_transfer_hook, owners))


@cache
def _overrides_a_transfer_hook(owner: type) -> bool:
    names = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
    return any(getattr(owner, name, None) is not getattr(DataHooks, name) for name in names)
