"""The kernel of `faults.TritonWindow`. It has a file of its own, as Triton is slow to import."""

import triton
import triton.language as tl


@triton.jit
def average_in_place(window: tl.tensor, LENGTH: tl.constexpr) -> None:
    """The mistake is the `constexpr`: each length is a new kernel."""
    total = 0.0
    for at in range(LENGTH):
        total += tl.load(window + at)
    tl.store(window, total / LENGTH)
