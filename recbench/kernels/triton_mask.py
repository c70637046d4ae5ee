"""The mask of `JaggedMask`, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def sees(
    i: tl.tensor, j: tl.tensor, history_end: tl.tensor, context: tl.tensor, window: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """Whether query i sees key j."""
    last = tl.where(i < context, tl.maximum(i, history_end - 1), i)
    group_start = i - tl.maximum(i - history_end, 0) % group
    seen = (j <= last) & ((j < history_end) | (j >= group_start))
    if window is not None:
        seen &= j >= tl.where(i - window < context, 0, i - window)
    return seen
