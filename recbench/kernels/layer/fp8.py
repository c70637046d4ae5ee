"""FP8 for the layer's products: each operand's format, and the scale that brings it into that format's range.

Scaling is delayed: an operand is scaled by the largest magnitudes that it had in earlier steps. So the kernel that
makes it can cast it at once, and only notes its new peak. Until there is an earlier step, it is measured first.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_STEPS_REMEMBERED = 16
_ALIGNED = 4
"""cuBLAS wants each scale on a boundary of 16 bytes."""


class Role(IntEnum):
    """A layer's operands, in the order of their scales in a checkpoint."""

    NORMED = 0
    W1 = 1
    GATED = 2
    W2 = 3
    D_OUT = 4
    D_UVQK = 5

    @property
    def dtype(self) -> torch.dtype:
        """Gradients need range more than they need digits."""
        return torch.float8_e5m2 if self >= Role.D_OUT else torch.float8_e4m3fn

    @property
    def target(self) -> float:
        """What the remembered peak is scaled to. It leaves room to grow, and anything beyond that saturates."""
        return torch.finfo(self.dtype).max / (16 if self >= Role.D_OUT else 2)


class Scale(NamedTuple):
    """Scalars in float32."""

    factor: Tensor
    inverse: Tensor
    peak: Tensor | None
    """A cast raises it to the largest magnitude that it meets."""


class Scales(nn.Module):
    """One layer's. A checkpoint loads whether or not it has them, so FP8 can be turned on or off in a resumed run."""

    peaks: Tensor
    """[roles, steps], with the latest step first."""
    _targets: Tensor

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        if enabled:
            self.register_buffer("peaks", torch.zeros(len(Role), _STEPS_REMEMBERED))
            self.register_buffer("_targets", torch.tensor([role.target for role in Role]), persistent=False)
        self._known: set[Role] = set()
        self._trained: set[Role] = set()
        self._factors: Tensor | None = None
        self._step_ended = False

    def prepare(self) -> None:
        """Before a forward pass. Only a backward pass changes the scales, so a recomputed one finds the same."""
        if self._step_ended:
            self._known |= self._trained
            self._factors = _factors(self.peaks.nan_to_num(0, 0).amax(dim=1), self._targets)
            if self.training:
                self.peaks.copy_(self.peaks.roll(1, 1))[:, 0].zero_()
                self._step_ended = False

    def end_step(self) -> None:
        self._step_ended = True

    def knows(self, role: Role) -> bool:
        return role in self._known

    def of(self, role: Role, values: Tensor | None = None) -> Scale:
        """It takes the `values` unless it `knows` the role."""
        if self.knows(role):
            assert self._factors is not None
            factors = self._factors[role]
        else:
            assert values is not None
            peak = values.abs().amax() if values.numel() else values.new_zeros(())
            factors = _factors(peak.float(), self._targets[role])
        if self.training:
            self._trained.add(role)
        return Scale(factors[0, 0], factors[1, 0], self.peaks[role, 0] if self.training else None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.enabled:
            saved = state.get(prefix + "peaks", torch.zeros(self.peaks.shape))
            self.peaks.copy_(saved)
            self._known, self._trained, self._step_ended = set(), {role for role in Role if saved[role].any()}, True


def _factors(peaks: Tensor, targets: Tensor) -> Tensor:
    """[..., 2, _ALIGNED]: each factor, and its inverse. Powers of two add no rounding of their own."""
    exponents = torch.where(peaks > 0, targets / peaks, 1).log2().floor().clamp(-64, 64)
    return torch.stack([exponents, -exponents], dim=-1)[..., None].expand(*peaks.shape, 2, _ALIGNED).exp2()
