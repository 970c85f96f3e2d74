"""The selection of a chunk from its values."""

import numpy as np
import pytest
import torch

from latentcbf.control.chunk_steering import select_candidate_index, select_chunk
from latentcbf.decision import Cause


@pytest.mark.parametrize(
    ("avoid_slack", "nominal_slack", "expected"),
    [
        ([1, 9, 9, 9], [1, 9, 9, 9], 0),  # the first sample is safe, so the others are ignored
        ([1, 2, 9, 9], [-1, 2, 9, 9], 1),  # the first sample's nominal value is unsafe
        ([1, 1, 1, 1], [-5, -0.5, 1, 1], 1),  # a nearly safe sample costs less than a large correction
        ([-1, -1, 1, 1], [1, 1, 1, 1], 2),  # the smallest correction that is safe
        ([-3, -3, -2, -1], [1, 1, 1, 1], 3),  # no candidate is safe, so the safest is selected
    ],
)
def test_candidates_are_selected_in_order_of_preference(avoid_slack, nominal_slack, expected):
    avoid_slack, nominal_slack, offset = torch.tensor([avoid_slack, nominal_slack, [0.0, 0, 1, 2]])
    assert select_candidate_index(avoid_slack, nominal_slack, offset, nominal_weight=1) == expected


@pytest.fixture
def batch_filter(dubins_filter, dubins_env):
    """A filter whose car hits an obstacle unless it turns."""
    dubins_filter.observe(dubins_env.reset(seed=0, options={"state": [-0.9, 0.6, 0]})[0])
    return dubins_filter.batch_filter


@pytest.mark.parametrize("shape", [(1, 1), (3, 11), (16, 16), (20, 30)])
def test_the_padded_graph_selects_as_torch_does_without_padding(dubins_filter, batch_filter, shape):
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, (*shape, 1)).astype(np.float32)
    step, used_samples = dubins_filter.step, torch.tensor(samples[:16, :16])
    inputs = torch.tensor(batch_filter.state), used_samples, torch.tensor(used_samples.shape[1:2])
    expected = select_chunk(step, dubins_filter.checkpoint.lookahead, *inputs, step.get_settings().threshold)
    assert batch_filter.select_chunk(samples) == pytest.approx(expected.numpy(), abs=1e-5)
    assert shape == (1, 1) or expected.abs().max() > 0.1


def test_a_nonfinite_sample_is_returned_only_if_it_is_the_first(batch_filter):
    samples = np.zeros((3, 16, 1), np.float32)
    expected, samples[1, 5], samples[2, 0] = batch_filter.select_chunk(samples), np.nan, np.inf
    assert np.array_equal(batch_filter.select_chunk(samples), expected) and expected.any()
    assert np.array_equal(batch_filter.select_chunk(samples[1:]), samples[1], equal_nan=True)


def test_no_chunk_is_steered_after_a_fault(batch_filter):
    batch_filter.set_fault(Cause.STALE_FRAME)
    assert not batch_filter.select_chunk(np.zeros((1, 16, 1), np.float32)).any()
