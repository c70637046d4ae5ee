"""The mask of `JaggedMask`, inside a kernel. Each form is cheapest when its first argument goes down a tile's rows."""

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


@triton.jit
def is_seen(
    j: tl.tensor,
    i: tl.tensor,
    length: tl.tensor,
    history_end: tl.tensor,
    context: tl.tensor,
    window: tl.tensor,
    group: tl.tensor,
) -> tl.tensor:
    """Whether key j is seen by query i, which may lie beyond the sequence."""
    end = tl.where(j < history_end, length, tl.minimum(j + group - (j - history_end) % group, length))
    if window is not None:
        end = tl.minimum(end, tl.maximum(j + 1, context) + window)
    return (i < tl.where(j < history_end, tl.minimum(context, length), 0)) | ((j <= i) & (i < end))
