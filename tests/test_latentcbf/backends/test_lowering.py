"""A lowered graph computes what torch computes, with fewer operations."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from latentcbf.backends.lowering.serialization import serialize_model
from latentcbf.backends.lowering.tracer import trace_function
from latentcbf.models.conditional import select_where
from latentcbf.runtime.onnx_session import OnnxSession
from world_model.images import resize_to_storage_size


def assert_matches_torch(function, x):
    """Trace `function` at zeros, and compare it at `x`. Return the operator counts of the main graph."""
    inputs, outputs = trace_function(function, {"x": np.zeros_like(x.numpy())})
    model = serialize_model(inputs, {f"y{index}": output for index, output in enumerate(outputs)})
    onnx.checker.check_model(model, full_check=True)
    with torch.no_grad():
        for actual, expected in zip(OnnxSession(model)({"x": x.numpy()}), function(x), strict=True):
            np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-5, strict=True)
    return Counter(node.op_type for node in onnx.load_from_string(model).graph.node if node.op_type != "Identity")


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x[:, None] * x[:, :, None], x[:, 0] + x[:, 1:2], x.reshape(-1, 2, 3) - torch.arange(3.0)],
        lambda x: [x.reshape(-1, 2, 3).sum(dim=1), x.reshape(-1, 2, 3).amax(dim=(0, 2)), x[:, None].norm(dim=-1)],
        lambda x: [x[:, :4], x[:, 2:], x[:, -1], x[:, 1::2][:, 1:], x.reshape(-1, 3, 2)[:, 1], *x.split(4, dim=1)],
        lambda x: [torch.cat([x, x.exp()], dim=1)[:, 7:9], torch.cat([x[:, :0], x, 2 * x], dim=1)[:, 4:8]],
        lambda x: [torch.cat([torch.cat([x, -x], dim=1), torch.cat([x.abs(), x], dim=1)])[:, :6]],
        lambda x: (
            [torch.stack([x, x.tanh()], dim=axis) for axis in (0, 1, -1)] + [nn.functional.pad(x, (2, 1), value=3)]
        ),
        lambda x: [x.reshape(-1, 2, 3).permute(2, 0, 1).transpose(0, 2), x[:, None].expand(-1, 2, -1)],
        lambda x: [x.maximum(torch.zeros(6)).minimum(torch.ones(6)), x.maximum(torch.arange(6.0)).minimum(x[:, :1])],
        lambda x: [torch.where(torch.ones(6) > 0, 1, x), torch.where(x > 0, 2, 3), (x != 0) & (x < 1), 1 - x],
        lambda x: [(x + 1) - torch.arange(6.0), (2 * x)[:, None] / 3, 3 * (x - 1), x.clamp(0, 1).clamp(0, 1) + 1 - 1],
        lambda x: [x.reshape(-1, 2, 3) @ torch.stack([x[:, :3], x[:, 3:], x[:, 1:4]], dim=1).transpose(1, 2)],
        lambda x: [x.gather(1, (x.argmax(dim=1, keepdim=True) - 1).clamp(min=0)), x[:, None].softmax(dim=-1), x],
    ],
)
def test_rearranged_tensors_match_torch(function, batch_size):
    assert_matches_torch(function, torch.randn(batch_size, 6))


def test_constant_factors_and_consecutive_layers_become_one_layer():
    first, second, scale = nn.Linear(6, 6), nn.Linear(6, 4), torch.rand(6) + 1
    counts = assert_matches_torch(lambda x: [3 * second(first((x - 1) / scale))[:, 1:3] + 2], torch.randn(2, 6))
    assert counts == {"Gemm": 1}


def test_a_nonfinite_constant_is_not_folded_into_other_columns():
    layer = nn.Linear(2, 2)
    assert_matches_torch(lambda x: [layer(x) / torch.tensor([0.0, 2.0])], torch.randn(1, 2))


def test_equal_expressions_are_computed_once_and_unused_ones_never():
    counts = assert_matches_torch(lambda x: [x.exp() + x.exp() * torch.ones(2), (x.sin(), x)[1]], torch.randn(2))
    assert counts == {"Exp": 1, "Add": 1}


@pytest.mark.parametrize(("batch_size", "expected_count"), [(1, 2), (3, 1)])
def test_a_long_weighted_sum_is_a_matrix_product(batch_size, expected_count):
    weights = torch.rand(1200)

    def compute_sums(x):
        return (x.flatten(1) * weights).sum(dim=1), x.flatten(1).norm(dim=1), (x * weights[:600]).sum(dim=1)

    assert assert_matches_torch(compute_sums, torch.rand(batch_size, 2, 600))["Gemm"] == expected_count


def test_a_recurrent_cell_matches_torch():
    cell = nn.GRUCell(4, 2)
    assert assert_matches_torch(lambda x: [cell(x[:, :4], cell(x[:, :4], x[:, 4:]))], torch.randn(3, 6))["GRU"] == 2


@pytest.mark.parametrize("size", [(15, 25), (10, 10), (23, 37), (41, 43)])
def test_resized_frames_match_torch(size):
    assert_matches_torch(lambda x: [resize_to_storage_size(x, 5)], torch.rand(2, *size, 3))


@pytest.mark.parametrize("values", [[-1.0, 2.0], [-1.0, -2.0]])
def test_a_conditional_value_is_computed_in_a_branch(values):
    def select_values(x):
        (inner,) = select_where(x > 1, (x.cos(), x))
        first, second = select_where(x > 0, (x.exp().sin() + inner, x), (3, x.exp()))
        return first + x.exp(), second

    counts = assert_matches_torch(select_values, torch.tensor(values))
    assert counts["If"] == counts["Exp"] == 1 and not counts["Sin"] + counts["Cos"]


@pytest.mark.parametrize("function", [lambda x: [x.cumprod(0)], lambda x: [x if x.sum() > 0 else -x]])
def test_an_unknown_operator_or_a_python_branch_is_rejected(function):
    with pytest.raises(NotImplementedError, match="must be a key of LOWERINGS, got aten"):
        trace_function(function, {"x": np.zeros(2, np.float32)})
