"""Forward plus backward of the PyTorch package's layers, beside torchao's. Two JSON lines per shape.

Times are medians in milliseconds, of rounds in which all take turns. `ratio` is torchao's best time over that of our
default settings, compiled as torchao is. `error` is the largest distance of our results from BF16's, as a share of their norm.

`threaded` is PyTorch's default, in which the backward pass has a thread of its own. A model wakes that once for all its
layers. A layer alone does too, and in a virtual machine that can outlast the layer. With `--layers`, several of one
shape share a backward pass, and the times are for each.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch_kernels import EXPERTS, LLAMA3_8B, TOKENS, randn, uneven_ends
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm
from triton.testing import do_bench

import fp8

Layer = Callable[[Tensor], Tensor]
# Otherwise a side could silently run uncompiled.
torch._dynamo.config.fail_on_recompile_limit_hit = True


class Case(NamedTuple):
    name: str
    x: Tensor
    weight: Tensor
    exact: Layer
    ours: Callable[..., Tensor]
    peers: dict[str, Layer]


def linear(name: str, n: int, k: int) -> Case:
    weight = nn.Parameter(randn(n, k))

    def torchao(recipe: str) -> Layer:
        layer = nn.Linear(k, n, bias=False, device="meta")
        layer.weight = weight
        return convert_to_float8_training(layer, config=Float8LinearConfig.from_recipe_name(recipe))

    exact, ours = (partial(matmul, weight=weight) for matmul in (nn.functional.linear, fp8.linear))
    peers = {f"torchao_{recipe}": torchao(recipe) for recipe in ("tensorwise", "rowwise")}
    return Case(f"linear/{name}", randn(TOKENS, k).requires_grad_(), weight, exact, ours, peers)


def grouped(name: str, experts: int, m: int, n: int, k: int) -> Case:
    weights, ends = nn.Parameter(randn(experts, n, k)), uneven_ends(experts, m)

    def layer(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, **options: matmul(x, weights.mT, ends, **options)

    peer = partial(layer(_to_fp8_rowwise_then_scaled_grouped_mm), pad_token_groups_for_grouped_mm=False)
    x, exact = randn(m, k).requires_grad_(), layer(torch._grouped_mm)
    return Case(f"grouped/{name}", x, weights, exact, layer(fp8.grouped_mm), {"torchao_rowwise": peer})


def contenders(case: Case, tune: bool) -> dict[str, Layer]:
    compiled = partial(torch.compile, dynamic=False, options={"coordinate_descent_tuning": tune})
    layers = {name: compiled(layer) for name, layer in ({"fp8": case.ours} | case.peers).items()}
    not_keeping = partial(case.ours, keep_weight=False)
    return layers | {"fp8_eager": case.ours, "fp8_eager_not_keeping": not_keeping, "bf16": case.exact}


def compare(cases: list[Case], tune: bool, count: int, with_profile: bool) -> Iterator[dict]:
    torch.compiler.reset()
    layers = [contenders(case, tune) for case in cases]
    grads = [torch.randn_like(case.exact(case.x)) for case in cases]
    leaves = [leaf for case in cases for leaf in (case.x, case.weight)]

    def step(name: str) -> tuple[Tensor, ...]:
        ys = [own[name](case.x) for own, case in zip(layers, cases)]
        return *(y.detach() for y in ys), *torch.autograd.grad(ys, leaves, grads)

    error = max(float((a - b).norm() / b.norm()) for a, b in zip(step("fp8"), step("bf16")))
    steps = {name: partial(step, name) for name in layers[0]}
    timed = partial(do_bench, warmup=20, rep=150, return_mode="median")
    for threaded in (True, False):
        with torch.autograd.set_multithreading_enabled(threaded):
            rounds = [[timed(run) / len(cases) for run in steps.values()] for _ in range(count)]
        times = {name: round(statistics.median(found), 3) for name, found in zip(steps, zip(*rounds))}
        best = min(cases[0].peers, key=times.__getitem__)
        ratio = round(times[best] / times["fp8"], 3)
        yield {"threaded": threaded} | times | {"ratio": ratio, "error": round(error, 3)}

    for name in ("fp8", best) if with_profile else ():
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            steps[name]()
            torch.cuda.synchronize()
        kernels = [(event.name[:40], round(event.device_time_total)) for event in profiler.events()]
        yield {"profile": name, "us": [(kernel, time) for kernel, time in kernels if time > 0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names to run, such as `linear` or `dsv3`")
    parser.add_argument("--layers", type=int, default=1, help="the layers in a backward pass")
    parser.add_argument("--rounds", type=int, default=9, help="the turns that each side takes")
    parser.add_argument("--tune", action="store_true", help="let Inductor tune its kernels, which takes minutes")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one step of each side")
    args = parser.parse_args()
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__}), flush=True)
    families: list[tuple[Callable[..., Case], dict]] = [(grouped, EXPERTS), (linear, LLAMA3_8B)]
    for make, shapes in families:
        for name, shape in shapes.items():
            if not args.cases or any(part in f"{make.__name__}/{name}" for part in args.cases):
                cases = [make(name, *shape) for _ in range(args.layers)]
                for line in compare(cases, args.tune, args.rounds, args.profile):
                    print(json.dumps({"case": cases[0].name, "layers": args.layers} | line), flush=True)


if __name__ == "__main__":
    main()
