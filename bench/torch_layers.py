"""Forward plus backward of the PyTorch package's layers, beside compiled torchao. One JSON line per shape.

    python torch_layers.py [linear] [grouped]

Times are medians in milliseconds. `ratio` is the time of torchao's fastest recipe over that of our default one, and
`error` is the largest distance of our results from BF16's, as a share of their norm.
"""

import json
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_kernels import EXPERTS, LLAMA3_8B, TOKENS, randn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm
from triton.testing import do_bench

import fp8

Layer = Callable[[Tensor], Tensor]


def compare(
    case: str, x: Tensor, weight: Tensor, exact: Layer, ours: dict[str, Layer], peers: dict[str, Layer]
) -> None:
    grad = torch.randn_like(exact(x))

    def step(layer: Layer) -> tuple[Tensor, ...]:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, weight), grad)

    def time(layer: Layer) -> float:
        torch.compiler.reset()
        compiled = torch.compile(layer, dynamic=False)
        return round(do_bench(lambda: step(compiled), warmup=50, rep=300, return_mode="median"), 3)

    error = max(float((a - b).norm() / b.norm()) for a, b in zip(step(ours["tilewise"]), step(exact)))
    times = {name: time(layer) for name, layer in ({"bf16": exact} | ours | peers).items()}
    ratio = min(times[name] for name in peers) / times["tilewise"]
    print(json.dumps({"case": case} | times | {"ratio": round(ratio, 2), "error": round(error, 3)}), flush=True)


def linear() -> None:
    def torchao(weight: nn.Parameter, recipe: str) -> Layer:
        layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        layer.weight = weight
        return convert_to_float8_training(layer, config=Float8LinearConfig.from_recipe_name(recipe))

    for name, (n, k) in LLAMA3_8B.items():
        x, weight = randn(TOKENS, k).requires_grad_(), nn.Parameter(randn(n, k))
        recipes = ("tensorwise", "rowwise")
        ours: dict[str, Layer] = {r: partial(fp8.linear, weight=weight, recipe=r) for r in ("tilewise", *recipes)}
        peers = {f"torchao_{recipe}": torchao(weight, recipe) for recipe in recipes}
        compare(f"linear/{name}", x, weight, partial(nn.functional.linear, weight=weight), ours, peers)


def grouped() -> None:
    """Group sizes are uneven (log-normal, sigma 0.5, seed 0), and multiples of 16, as torchao needs them."""

    def one(name: str, experts: int, m: int, n: int, k: int) -> None:
        shares = torch.randn(experts, generator=torch.Generator().manual_seed(0)).mul(0.5).softmax(0)
        ends = (shares.cumsum(0) * m / 16).round().mul(16).int().cuda()
        weights = randn(experts, n, k).requires_grad_()

        def layer(product: Callable[..., Tensor], **options: bool) -> Layer:
            return lambda x: product(x, weights.mT, ends, **options)

        peer = layer(_to_fp8_rowwise_then_scaled_grouped_mm, pad_token_groups_for_grouped_mm=False)
        x, ours = randn(m, k).requires_grad_(), {"tilewise": layer(fp8.grouped_mm)}
        compare(f"grouped/{name}", x, weights, layer(torch._grouped_mm), ours, {"torchao_rowwise": peer})

    for name, shape in EXPERTS.items():
        one(name, *shape)


if __name__ == "__main__":
    groups = {f.__name__: f for f in (linear, grouped)}
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__}))
    for group in sys.argv[1:] or groups:
        groups[group]()
