import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8

pytestmark = pytest.mark.usefixtures("device")
TORCHAO = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
RECIPES = [*TORCHAO, "blockwise", "tilewise", "mxfp8"]
INPUTS = {
    "matrix": lambda: randn(48, 160),
    "3-d": lambda: randn(2, 24, 160),
    "strided": lambda: randn(48, 400)[:, 3:163],
    "every other": lambda: randn(48, 320)[:, ::2],
    "transposed": lambda: randn(160, 48).mT,
    "3 tokens": lambda: randn(3, 160),
}


def randn(*shape):
    return here(torch.randn(*shape, dtype=torch.bfloat16, device="cpu"))


def here(x):
    """Numbers are drawn on the CPU, so that every device gets the same."""
    return x.to(torch.get_default_device())


def results(run, *inputs):
    """The output, and the gradients of the inputs that have one."""
    y = run()
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(y)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad)


def assert_close(ours, theirs, tolerance):
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        assert (a.float() - b.float()).norm() <= tolerance * b.float().norm()


@pytest.mark.parametrize("recipe", TORCHAO)
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("variant", ["plain", "bias", "frozen"])
def test_the_layer_matches_torchao(recipe, kind, variant):
    ours = nn.Sequential(nn.Linear(160, 96, bias=variant == "bias", dtype=torch.bfloat16))
    ours[0].weight.requires_grad_(variant != "frozen")
    config = Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    theirs = convert_to_float8_training(copy.deepcopy(ours), config=config)
    assert fp8.convert(ours, recipe).converted == ["0"]
    x = INPUTS[kind]().requires_grad_()
    # FP8 itself is ten times further from the exact GEMM.
    assert_close(*(results(lambda m=m: m(x), x, *m.parameters()) for m in (ours, theirs)), 2**-8)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(131, 200, 77), (1, 5, 1), (0, 8, 4)])
def test_any_shape_is_near_the_exact_gemm(recipe, shape):
    tokens, inputs, outputs = shape
    x, w = (here(torch.rand(rows, inputs, device="cpu")).requires_grad_() for rows in (tokens, outputs))
    assert_close(results(lambda: fp8.linear(x, w, recipe=recipe), x, w), results(lambda: x @ w.T, x, w), 0.08)


def test_an_outlier_is_not_rounded_by_default():
    if torch.get_default_device().type != "cpu":
        pytest.skip("some GPUs take only powers of two as scales")
    x, w = torch.zeros(1, 128), torch.eye(128)
    x[0, :2] = torch.tensor([1000.0, 1.0])
    assert fp8.linear(x, w)[0, 0].item() == pytest.approx(1000, rel=1e-6)
    assert fp8.linear(x, w, recipe="blockwise")[0, 0].item() == 1024


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stored", ["outputs first", "inputs first"])
def test_each_group_is_a_linear_layer(recipe, stored):
    ends = [3, 3, 133, 261, 270]
    x = randn(280, 72).requires_grad_()
    w = (randn(5, 136, 72).mT if stored == "outputs first" else randn(5, 72, 136)).requires_grad_()

    def one_by_one():
        groups = [fp8.linear(x[a:b], w[i].mT, recipe=recipe) for i, (a, b) in enumerate(zip([0, *ends], ends))]
        return torch.cat([*groups, x.new_zeros(10, 136)])

    grouped = results(lambda: fp8.grouped_mm(x, w, torch.tensor(ends), recipe=recipe), x, w)
    assert_close(grouped, results(one_by_one, x, w), 2**-8)


@pytest.mark.parametrize("recipe", RECIPES)
def test_groups_in_float32_are_those_in_bfloat16(recipe):
    x, w, ends = randn(140, 72), randn(2, 72, 136), torch.tensor([3, 133])

    def run(dtype):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, w)]
        return results(lambda: fp8.grouped_mm(*inputs, ends, recipe=recipe), *inputs)

    assert_close(run(torch.float32), [tensor.float() for tensor in run(torch.bfloat16)], 2**-8)


@pytest.mark.parametrize("rows, ends", [(4, [0, 0]), (0, [0, 0]), (4, [])])
def test_rows_in_no_group_give_zeros(rows, ends):
    x, w = torch.full((rows, 32), torch.nan, requires_grad=True), randn(len(ends), 32, 16).requires_grad_()
    y, *gradients = results(lambda: fp8.grouped_mm(x, w, torch.tensor(ends, dtype=torch.int32)), x, w)
    assert y.shape == (rows, 16) and not any(tensor.any() for tensor in gradients)
    assert not ends or not y.any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_keeping_the_weight_changes_no_result(recipe):
    x, w, ends = (
        randn(280, 72).requires_grad_(),
        randn(5, 136, 72).requires_grad_(),
        torch.tensor([3, 3, 133, 261, 270]),
    )

    def both(keep):
        how = {"recipe": recipe, "keep_weight": keep}
        return results(lambda: fp8.linear(x, w[0], **how) + fp8.grouped_mm(x, w.mT, ends, **how), x, w)

    assert_close(both(True), both(False), 0)


def test_only_what_the_backward_pass_needs_is_kept():
    def kept(x_learns, w_learns, keep_weight):
        x, w, saved = randn(48, 160).requires_grad_(x_learns), randn(960, 160).requires_grad_(w_learns), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            fp8.linear(x, w, keep_weight=keep_weight)
        return sorted(
            "x" if quantized.nbytes < w.numel() else "w" for quantized in saved if quantized.dtype == torch.uint8
        )

    assert kept(True, True, None) == ["w", "x"]
    assert kept(True, True, False) == kept(False, True, True) == ["x"]
    assert kept(True, False, True) == ["w"]


def test_a_second_derivative_is_refused():
    x = randn(4, 32).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fp8.linear(x, x.detach()).sum(), x, create_graph=True)


def test_copies_threads_and_inference_agree():
    layer, x = fp8.Linear(32, 16, recipe="rowwise"), torch.randn(4, 32)
    expected, stored = layer(x), pickle.dumps(layer)
    assert b"fp8._" not in stored
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda layer: layer(x), [pickle.loads(stored), copy.deepcopy(layer)] * 4))
    with torch.inference_mode():
        found.append(layer(x))
    assert all(torch.equal(y, expected) for y in found)


def test_a_weight_that_changes_unseen_is_quantized_again():
    layer, x = fp8.Linear(32, 16, bias=False), torch.randn(4, 32)
    before, version = layer(x), layer.weight._version
    layer.weight.data.mul_(2)
    assert layer.weight._version == version and torch.equal(layer(x), 2 * before)


def test_autocast_gives_bf16_and_f32_gradients(device):
    layer, x = fp8.Linear(32, 16), torch.randn(4, 32, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        ours = results(lambda: layer(x), x, layer.weight)
        assert_close(ours, results(lambda: nn.Linear.forward(layer, x), x, layer.weight), 0.08)
    assert [tensor.dtype for tensor in ours] == [torch.bfloat16, torch.float32, torch.float32]
    with torch.autocast(device, torch.float16), pytest.raises(TypeError, match="autocast with"):
        layer(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    layer, x = fp8.Linear(32, 16), torch.randn(4, 32, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), [x, layer.weight])
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert_close([x.grad, layer.weight.grad], expected, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_selective_checkpoint_can_keep_the_experts_gemm(compiled):
    x, w, ends = randn(20, 32).requires_grad_(), randn(2, 32, 16).requires_grad_(), torch.tensor([3, 17])
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.fp8.matmul.default])

    def model():
        return fp8.grouped_mm(x, w, ends).square()

    def selective():
        return checkpoint(model, use_reentrant=False, context_fn=policy)

    run = torch.compile(selective, fullgraph=True, backend="aot_eager") if compiled else selective
    assert_close(results(run, x, w), results(model, x, w), 0)


@pytest.mark.parametrize(
    "recipe, keep_weight, backend", [("tilewise", None, "inductor"), ("rowwise_with_gw_hp", False, "aot_eager")]
)
def test_compiling_changes_nothing(recipe, keep_weight, backend):
    how = {"recipe": recipe, "keep_weight": keep_weight}
    w, experts = randn(40, 24).requires_grad_(), randn(2, 56, 40).requires_grad_()

    def model(x, ends):
        return fp8.grouped_mm(fp8.linear(x, w, **how), experts.mT, ends, **how)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 150):
        x, ends = randn(tokens, 24).requires_grad_(), torch.tensor([2, tokens - 1], dtype=torch.int32)
        ours, eager = (
            results(lambda run=run, x=x, ends=ends: run(x, ends), x, w, experts) for run in (compiled, model)
        )
        assert_close(ours, eager, 0)


def test_compiled_groups_are_checked_too():
    compiled, x = torch.compile(fp8.grouped_mm, fullgraph=True, backend="aot_eager"), randn(4, 8).cpu()
    with pytest.raises(RuntimeError, match="must not fall"):
        compiled(x, randn(2, 8, 8).cpu(), torch.tensor([3, 2]).cpu())


def test_compiled_groups_may_be_a_slice():
    x, w, starts, searched = randn(20, 32), randn(2, 32, 16), torch.tensor([0, 3, 17]), []

    def inductor(graph, inputs):
        searches = graph.graph.find_nodes(op="call_function", target=torch.searchsorted)
        searched.extend(node.args[0].meta["example_value"] for node in searches)
        return torch._inductor.compile(graph, inputs)

    y = torch.compile(lambda: fp8.grouped_mm(x, w, starts[1:]), fullgraph=True, backend=inductor)()
    assert torch.equal(y, fp8.grouped_mm(x, w, starts[1:]))
    # Only a GPU's search drops the offset, so the result alone would show nothing on the CPU.
    assert [ends.storage_offset() for ends in searched] == [0]


def test_a_compiled_checkpoint_keeps_only_its_inputs():
    layer, x, kept = fp8.Linear(32, 16), torch.randn(4, 32, requires_grad=True), set()
    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.dtype) or t, lambda t: t):
        y = compiled(x)
    assert kept == {torch.float32}
    assert_close(results(lambda: y, x, layer.weight), results(lambda: layer(x), x, layer.weight), 0)


def test_work_follows_the_current_stream(device):
    if device == "cpu":
        pytest.skip("the CPU has no streams")
    x, w = randn(4096, 4096), randn(4096, 4096)
    expected, side = fp8.linear(x, w), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fp8.linear(x, w)
        torch.cuda._sleep(10**8)
        y = fp8.linear(2 * x, w)
    torch.cuda.current_stream().wait_stream(side)
    assert_close([y], [2 * expected], 2**-8)


@pytest.mark.parametrize("recipe, grouped", [("rowwise", False), ("tilewise", False), ("tilewise", True)])
def test_thousands_of_large_gemms_give_the_same_bits(device, recipe, grouped):
    """A race between the warps of a kernel may show in one of a thousand, and only in some shapes."""
    if device == "cpu":
        pytest.skip("it would take hours")
    x, w = randn(8192, 14336).requires_grad_(), randn(4096, 14336).requires_grad_()
    grad, ends = randn(8192, 4096), torch.tensor([8192])

    def step():
        y = fp8.grouped_mm(x, w[None].mT, ends, recipe=recipe) if grouped else fp8.linear(x, w, recipe=recipe)
        return y.detach(), *torch.autograd.grad(y, (x, w), grad)

    first = step()
    assert sum((a != b).any() for _ in range(3000) for a, b in zip(first, step())) == 0


def test_a_nan_stays_visible():
    x = torch.ones(2, 32)
    x[0, 5] = torch.nan
    assert fp8.linear(x, torch.ones(4, 32)).isnan().all(1).tolist() == [True, False]


def test_bad_input_is_named():
    x, w = torch.ones(4, 8), torch.ones(2, 8, 8)
    for error, words, call in [
        (ValueError, "no recipe 'delayed'", lambda: fp8.linear(x, x, recipe="delayed")),
        (ValueError, r"\(4, 8\) does not fit", lambda: fp8.linear(x, x.T)),
        (TypeError, "float16", lambda: fp8.linear(x.half(), x)),
        (ValueError, "one device", lambda: fp8.linear(x, x.to("meta"))),
        (ValueError, "one device", lambda: fp8.grouped_mm(x, w, torch.tensor([3, 4]).to("meta"))),
        (RuntimeError, "unconverted model", lambda: torch.export.export(fp8.Linear(8, 8), (x,))),
        (ValueError, "shapes must be", lambda: fp8.grouped_mm(x, w, torch.tensor([4]))),
        (TypeError, "int32", lambda: fp8.grouped_mm(x, w, torch.ones(2))),
        (RuntimeError, "must not fall", lambda: fp8.grouped_mm(x.cpu(), w.cpu(), torch.tensor([3, 2]).cpu())),
        (RuntimeError, "must not fall", lambda: fp8.grouped_mm(x.cpu(), w.cpu(), torch.tensor([-1, 2]).cpu())),
        (RuntimeError, "exceed the rows", lambda: fp8.grouped_mm(x.cpu(), w.cpu(), torch.tensor([3, 5]).cpu())),
    ]:
        with pytest.raises(error, match=words):
            call()
