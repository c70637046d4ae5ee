"""Times the attention kernel over shapes, beside cuDNN's."""

from recbench.kernels import Attention
from recbench.micro.passes import Passes
from recbench.micro.sweep import Shape, Sweep


class AttentionSweep(Sweep):
    """Causal attention alone, on random bf16 inputs."""

    def passes(self, shape: Shape, attention: Attention) -> Passes:
        q, k, v, d_out = (x.unflatten(1, (shape.heads, -1)) for x in self.random(4, shape))
        mask, inputs = self.mask(shape), [x.requires_grad_() for x in (q, k, v)]
        return Passes(lambda: attention(q, k, v, mask, 1 / shape.length), inputs, d_out)

    def flops(self, shape: Shape) -> tuple[float, float]:
        return shape.attention_forward_flops, 3.5 * shape.attention_forward_flops
