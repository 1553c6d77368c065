"""Many of PyTorch's operators, over many types: `operators.py SHARD SHARDS`."""

import hashlib
import sys

import torch
from torch.nn import functional as nn

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor frac log log10
log1p log2 neg reciprocal round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc bitwise_not
logical_not isnan nan_to_num nonzero flip0 roll0 tril triu"""
BINARY = """add mul div atan2 maximum minimum fmax fmin fmod remainder floor_divide pow eq lt
logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift copysign
heaviside hypot logaddexp logaddexp2 nextafter"""
ALONG = """sum nansum mean amax amin max min argmax argmin std norm any all cumsum cummax cummin
sort median mode softmax log_softmax logsumexp kthvalue"""
OTHERS = {
    "flip0": lambda x: x.flip(0),
    "roll0": lambda x: x.roll(3, 0),
    "norm": lambda x, along: x.norm(dim=along),
    "kthvalue": lambda x, along: whichever_index(x, along, *x.kthvalue(3, along, True)),
    "median": lambda x, along: whichever_index(x, along, *x.median(along, True)),
}
LAYERS = {
    **{
        name: getattr(nn, name)
        for name in ("gelu", "silu", "elu", "mish", "softplus", "hardswish", "glu")
    },
    "layer_norm": lambda x: nn.layer_norm(x, x.shape[1:]),
    "group_norm": lambda x: nn.group_norm(x.view(4, 16, -1), 4),
    "max_pool": lambda x: nn.max_pool2d(x[None], 2),
    "avg_pool": lambda x: nn.avg_pool2d(x[None], 2),
    "bilinear": lambda x: nn.interpolate(x[None, None], scale_factor=0.5, mode="bilinear"),
    "nearest": lambda x: nn.interpolate(x[None, None], scale_factor=2),
    "cross_entropy": lambda x: nn.cross_entropy(x, torch.arange(64, device="cuda")),
    "huber": lambda x: nn.smooth_l1_loss(x, x.detach().flip(1)),
    "topk": lambda x: x.topk(5).values,
    "cat": lambda x: torch.cat([x, x], 1),
    "index": lambda x: x[torch.arange(63, 0, -2, device="cuda")],
}
TYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64
TYPES += torch.int32, torch.int64, torch.uint8, torch.int8, torch.int16


def whichever_index(x, along, values, indices):
    """Threads with equal values race to write their index, so PyTorch promises only one of them."""
    return values, x.cpu().gather(along, indices.cpu())


def cases(x):
    for name in UNARY.split():
        function = OTHERS.get(name) or getattr(torch, name)
        yield name, lambda f=function: (f(x), f(x[:, ::2]))
    for name in BINARY.split():
        yield name, lambda f=getattr(torch, name): (f(x, x.flip(0)), f(x, x[:, :1]))  # noqa: B008
    for name in ALONG.split():
        function = OTHERS.get(name) or getattr(torch, name)
        yield name, lambda f=function: (f(x, 0), f(x, 1))
    for name, layer in LAYERS.items() if x.is_floating_point() else ():

        def both_ways(layer=layer):
            out = layer(leaf := x.clone().requires_grad_())
            return out, torch.autograd.grad(out.sum(), leaf)

        yield name, both_ways


def flattened(results):
    for each in results:
        yield from flattened(each) if isinstance(each, tuple) else [each]


if __name__ == "__main__":
    shard, shards = map(int, sys.argv[1:])
    torch.manual_seed(0)
    values = torch.rand(64, 200) * 9 + 1
    every = [(kind, *case) for kind in TYPES for case in cases(values.to(kind).cuda())]
    for kind, name, case in every[shard::shards]:
        try:
            results = [each.detach().cpu().flatten() for each in flattened(case())]
        except (NotImplementedError, RuntimeError) as error:
            if "CUDA error" in str(error):
                raise
            continue  # not for this type
        data = b"".join(each.contiguous().view(torch.uint8).numpy().tobytes() for each in results)
        print(name, kind, hashlib.sha256(data).hexdigest()[:16])
