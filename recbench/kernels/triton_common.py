"""What the Triton kernels of attention and of the layer share: SiLU, and the mask of `JaggedMask`.

SiLU goes through tanh: SiLU(x) = h + h·tanh(h), where h = x/2. The mask has two forms, `sees` and `is_seen`. Each is
cheapest when its first argument goes down a tile's rows.
"""

import triton
import triton.language as tl


@triton.jit
def tanh(h: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    if APPROXIMATE:  # One instruction, and as exact as a 16-bit float.
        t = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [h], tl.float32, True, 1)
    else:
        t = 2.0 * tl.sigmoid(2.0 * h) - 1.0
    return t


@triton.jit
def silu_and_slope(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of a float32 tensor. The compiler drops whichever goes unused."""
    h = 0.5 * x
    t = tanh(h, APPROXIMATE)
    silu = tl.fma(h, t, h)
    sigmoid = 0.5 * t + 0.5
    return silu, tl.fma(silu, 1.0 - sigmoid, sigmoid)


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
