"""SiLU for Triton kernels, through tanh: SiLU(x) = h + h·tanh(h), where h = x/2."""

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
