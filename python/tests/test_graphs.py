"""CUDA graphs, by hand and through `torch.compile`."""

import copy

import pytest
import torch
from helpers import distance
from torch import nn

import fp8

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(torch.version.hip), reason="CUDA graphs need an NVIDIA GPU"
)
WIDTH, TOKENS = 1024, 2048


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Block(nn.Module):
    """A layer of each kind. `rowwise` needs workspaces."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = fp8.Linear(WIDTH, WIDTH), fp8.Linear(WIDTH, WIDTH, recipe="rowwise")
        self.frozen = nn.Sequential(nn.Linear(WIDTH, WIDTH))
        self.gate_up, self.down = nn.Parameter(randn(4, 256, WIDTH) / 32), nn.Parameter(randn(4, WIDTH, 128) / 11)
        fp8.convert(self.to("cuda", torch.bfloat16).frozen, frozen_fp8=True)

    def forward(self, x):
        weights, picks = x[:, :4].float().topk(2)
        y = self.frozen(self.second(self.first(x)))
        return fp8.experts(y, self.gate_up, self.down, picks, weights)


def step(block, x, run=None):
    x = x.detach().requires_grad_()
    y = (block if run is None else run)(x)
    trained = [weight for weight in block.parameters() if weight.requires_grad]
    return y.detach(), *torch.autograd.grad(y, [x, *trained], y.detach())


def captured(block, x):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(block, x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step(block, x)
    return graph, results


def test_a_replay_reads_new_inputs_and_weights():
    block, x = Block(), randn(TOKENS, WIDTH)
    graph, results = captured(block, x)
    for _ in range(3):
        x.normal_()
        block.first.weight.data.mul_(1.1)
        graph.replay()
        torch.testing.assert_close(results, step(block, x), rtol=0, atol=0)


def test_graphs_of_one_stream_replay_side_by_side():
    block, inputs = Block(), [randn(TOKENS, WIDTH) for _ in range(2)]
    graphs, results = zip(*(captured(block, x) for x in inputs))
    expected, streams = [step(block, x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    for _ in range(50):
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


def test_reduce_overhead_captures_the_layers(monkeypatch):
    block, ops = Block(), []
    compiled, run = torch.compile(copy.copy(block), mode="reduce-overhead", fullgraph=True), fp8._ops.run
    monkeypatch.setattr(fp8._ops, "run", lambda op, *rest: ops.append(op) or run(op, *rest))
    for _ in range(4):
        x = randn(TOKENS, WIDTH)
        expected = step(block, x)
        ops.clear()
        torch.compiler.cudagraph_mark_step_begin()
        assert all(distance(*pair) < 0.02 for pair in zip(step(block, x, compiled), expected, strict=True))
    assert not ops


def test_a_capture_without_a_warm_up_is_refused():
    x = randn(48, 80)
    fp8.linear(x, x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="warm up"):
        fp8.linear(2 * x[1:], x)
