import copy
import pickle
from contextlib import ExitStack

import pytest
import torch
from helpers import distance, step, tiny
from torch.nn.functional import silu

import fp8

pytestmark = pytest.mark.usefixtures("device")
RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "tilewise", "mxfp8"]


def inputs(tokens=70, count=5, width=144, hidden=80, top_k=3):
    """Expert 1 gets no token."""
    with torch.device("cpu"):
        x, weights = torch.randn(tokens, width), torch.rand(tokens, top_k)
        gate_up, down = torch.randn(count, 2 * hidden, width) / 12, torch.randn(count, width, hidden) / 9
        picks = (torch.rand(tokens, count) - torch.eye(count)[1]).topk(top_k).indices
    x, gate_up, down, weights, picks = (t.to(torch.get_default_device()) for t in (x, gate_up, down, weights, picks))
    return x.requires_grad_(), gate_up.requires_grad_(), down.requires_grad_(), picks, weights.requires_grad_()


def exact(x, gate_up, down, picks, weights):
    gate, up = (x @ gate_up.mT).chunk(2, dim=-1)
    results = silu(gate) * up @ down.mT
    return sum(((picks == expert) * weights).sum(1, keepdim=True) * rows for expert, rows in enumerate(results))


def results(function, arguments, **options):
    y = function(*arguments, **options)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(y)
    return y, *torch.autograd.grad(y, [x for x in arguments if x.requires_grad], grad)


def assert_near_exact(arguments, tolerance=0.09, **options):
    for ours, theirs in zip(results(fp8.experts, arguments, **options), results(exact, arguments), strict=True):
        assert ours.dtype == theirs.dtype and 0.005 < distance(ours, theirs) < tolerance


@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_and_their_gradients_are_near_the_exact_ones(recipe):
    # The gradients of `tensorwise` have two bits of mantissa.
    assert_near_exact(inputs(), 0.12 if recipe == "tensorwise" else 0.09, recipe=recipe)


def test_a_pick_that_is_no_expert_adds_nothing():
    arguments = inputs()
    arguments[3][0], arguments[3][1, 0], arguments[3][2, 1] = 5, -1, 2**32
    assert_near_exact(arguments)
    y, grad_x, *_, grad_weights = results(fp8.experts, arguments)
    assert not (y[0].any() or grad_x[0].any() or grad_weights[0].any())


@pytest.mark.parametrize("learning", [0, 1, 2, 4])
def test_each_gradient_is_the_same_alone(learning):
    arguments = inputs()
    y, *gradients = results(fp8.experts, arguments, keep_weight=False)
    alone = [x if place == learning else x.detach() for place, x in enumerate(arguments)]
    torch.testing.assert_close(results(fp8.experts, alone), (y, gradients[min(learning, 3)]), rtol=0, atol=0)


def test_no_tokens_give_gradients_of_zero():
    y, *gradients = results(fp8.experts, inputs(tokens=0))
    assert y.shape == (0, 144) and len(gradients) == 4 and not any(gradient.any() for gradient in gradients)


def test_shapes_that_do_not_fit_are_named():
    x, gate_up, down, picks, weights = inputs()
    with pytest.raises(ValueError, match=r"not \(70, 144\), \(5, 144, 160\)"):
        fp8.experts(x, gate_up.mT, down, picks, weights)


def norm(gradients):
    return torch.stack([gradient.norm() for gradient in gradients.values()]).norm()


def gradients_under_the_routing_of(plain, model):
    """Rounding sends a few tokens to other experts, which would move their gradients more than FP8 itself does."""
    routings = []
    with ExitStack() as hooks:
        for name in (name for name, _ in plain.named_modules() if name.endswith(".experts")):
            theirs, ours = plain.get_submodule(name), model.get_submodule(name)
            keep = lambda _, given: routings.append([tensor.detach() for tensor in given[1:]])
            hooks.enter_context(theirs.register_forward_pre_hook(keep))
            hooks.enter_context(ours.register_forward_pre_hook(lambda _, given: (given[0], *routings.pop(0))))
        step(plain)
        return step(model)[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
def test_a_converted_model_matches_the_unconverted_one(family):
    model, plain = tiny(family), tiny(family)
    keys, report = list(model.state_dict()), fp8.convert(model)
    assert report.share > 0.9 and list(model.state_dict()) == keys
    assert set(report.left.values()) == {"a router", "an output head"}
    (loss, gradients), (exact_loss, exact_gradients) = step(model), step(plain)
    assert abs(loss - exact_loss) < 0.01 and abs(norm(gradients) / norm(exact_gradients) - 1) < 0.02
    gradients = gradients_under_the_routing_of(plain, model)
    for name, expected in exact_gradients.items():
        assert "experts" not in name or 0.005 < distance(gradients[name], expected) < 0.15, name

    layer = model.model.layers[1].mlp
    x = torch.randn(2, 24, 128, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    first = lambda y: y[0] if isinstance(y, tuple) else y
    torch.testing.assert_close(*(results(lambda x, f=f: first(f(x)), [x]) for f in (compiled, layer)))


def test_a_compiled_model_matches_the_eager_one():
    model = tiny("qwen3_moe", num_hidden_layers=1)
    fp8.convert(model)
    loss, gradients = copy.deepcopy(step(model))
    model.model.layers[0].mlp.compile(fullgraph=True)
    compiled_loss, compiled_gradients = step(model)
    assert abs(loss - compiled_loss) < 1e-3
    assert all(distance(compiled_gradients[name], gradient) < 0.02 for name, gradient in gradients.items())


def test_experts_that_are_left_stay_exact_and_the_report_names_them():
    model, plain = tiny("qwen3_moe"), tiny("qwen3_moe")
    report = fp8.convert(
        model, filter=lambda layer, _: layer.in_features < 0, experts_filter=lambda _, name: ".1." in name
    )
    assert report.converted == ["model.layers.1.mlp.experts"] and 0.3 < report.share < 0.5
    assert "  model.layers.0.mlp.experts: refused by the filter\n  model.layers.*.mlp.gate (2): a router" in str(report)
    x = torch.randn(1, 9, 128)
    layers = zip(pickle.loads(pickle.dumps(model.model.layers)), plain.model.layers)
    assert [torch.equal(ours.mlp(x), theirs.mlp(x)) for ours, theirs in layers] == [True, False]
