"""Both passes of the attention's and the layer's kernels on a small ragged batch, for the sanitizer and the compiler.

Each function returns its results and gradients.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from recbench.kernels import FusedOps, JaggedMask, PaddedMask, TritonAttention
from recbench.kernels.blocks import Block, zero_total
from recbench.kernels.layer import Exchange, LayerSettings, LayerWeights, Scales, Term

LENGTHS, TARGETS, SCORED = [0, 1, 300, 64, 129], [0, 0, 20, 9, 1], [*range(281, 301), *range(356, 365), 493]
TOKENS = sum(LENGTHS)
EVERY_RULE = {"context": 3, "window": 200, "target_group": 2}
aten = torch.ops.aten


class ProductsOnTheHost(TorchDispatchMode):
    """cuBLAS's kernels crash racecheck, and are not ours to check."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in (aten.mm, aten.addmm, aten.addmm_, aten._scaled_mm):
            return op(*args, **kwargs or {})
        on_host = tree_map_only(torch.Tensor, lambda each: each.cpu().float(), args)
        if op.overloadpacket is aten._scaled_mm:
            left, right, left_scale, right_scale, *_ = on_host
            return (left @ right * left_scale * right_scale).to(args[6]).cuda()
        result = op(*on_host).to(args[0].dtype)
        return args[0].copy_(result) if op.overloadpacket is aten.addmm_ else result.cuda()


def ragged_mask(rules=EVERY_RULE, spare=0):
    offsets, targets = torch.tensor([0, *LENGTHS]).cumsum(0).cuda(), torch.tensor(TARGETS).cuda()
    if spare:
        return PaddedMask(offsets, targets, **rules, tokens=TOKENS + spare, longest=max(LENGTHS))
    return JaggedMask(offsets, targets, LENGTHS, **rules)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).div(8).to(dtype).cuda().requires_grad_()


def with_gradients(out, inputs):
    return [out, *torch.autograd.grad(out, inputs, out.detach())]


def attend(attention, head_dim, dtype=torch.bfloat16, rules=EVERY_RULE, spare=0):
    inputs = [random(TOKENS + spare, 2, head_dim, dtype=dtype) for _ in "qkv"]
    return with_gradients(attention(*inputs, ragged_mask(rules, spare), 0.1), inputs)


def attend_rows(head_dim, dtype=torch.bfloat16):
    inputs = [random(tokens, 2, head_dim, dtype=dtype) for tokens in (len(SCORED), TOKENS, TOKENS)]
    return with_gradients(TritonAttention().of_rows(*inputs, torch.tensor(SCORED).cuda(), ragged_mask(), 0.1), inputs)


def add_block(attention, head_dim, dtype=torch.bfloat16):
    q, k, v, d_out = (random(TOKENS // 2, 2, head_dim, dtype=dtype).detach() for _ in range(4))
    block, totals = Block(ragged_mask(), 0.1, 2, 0, 1), [zero_total(q) for _ in range(4)]
    attention.blocks().forward(block, q, k, v, totals[:1])
    attention.blocks().backward(block, [q, d_out], k, v, totals[1:])
    return totals


def train(attention, head_dim, width, heads=2, dtype=torch.bfloat16, scored=False, **options):
    """One layer. With `scored` it is the last, for those rows alone."""
    ops, inner, mask = FusedOps(), heads * head_dim, ragged_mask()
    fp8 = Scales(True).cuda() if options.pop("fp8", False) else None
    settings = LayerSettings(heads, 1e-5, 0.2, False, Exchange(), fp8=fp8)._replace(**options)
    gated = inner * (3 if settings.meta else 1)
    shapes = [width], [width], [4 * inner, width], [4 * inner], [inner], [inner], [width, gated]
    weights = LayerWeights(*(random(*shape, dtype=torch.float32) for shape in shapes))
    x, rows = random(TOKENS, width, dtype=dtype), torch.tensor(SCORED).cuda()
    for _ in range(2 if fp8 else 1):  # The first step measures the scales, with other kernels.
        if scored:
            every = ops.project_keys(x, rows, weights, settings)
            projection = ops.project(every.residual, weights, settings)
            with every.saving:
                attended = attention.of_rows(projection.q, every.k, every.v, rows, mask, 0.1)
        else:
            projection = ops.project(x, weights, settings)
            attended = ops.attend(attention, projection, mask, 0.1)
        results = with_gradients(ops.output(attended.flatten(1), projection, weights, settings), [x, *weights])
    return results


def embed(width, dtype=torch.bfloat16):
    """Some tokens get nothing, some rows are not looked up, and others are by more than one program's worth."""
    tables = [random(2, width, dtype=torch.float32), random(1000, width, dtype=dtype)]
    terms = [Term(rows, torch.randint(-1, len(rows), (TOKENS,)).cuda(), 0.5) for rows in tables]
    return with_gradients(FusedOps().embed(terms, 0.2, dtype), tables)
