"""The barrier condition."""

import pytest
import torch

from latentcbf.control.constraint import build_constraint, compute_q_lower_bound


def test_the_q_lower_bound_decays_to_the_threshold_and_is_never_below_it():
    assert compute_q_lower_bound(torch.tensor([0.6, 0.1, -0.3]), 0.1, 0.8) == pytest.approx([0.5, 0.1, 0.1])


def test_the_value_is_at_most_the_margin_and_the_fallback_q(make_known_model, make_known_safety_model):
    """z′ = z + a, and the margin is z. The first fallback action raises it, and the second lowers it."""
    safety_model = make_known_safety_model(make_known_model(torch.add), lambda z: z[..., 0])
    z, nominal, fallback = torch.ones(2, 1), torch.full((2, 1), -0.25), torch.tensor([[0.5], [-0.5]])
    constraint = build_constraint(safety_model, z, nominal, fallback, threshold=0.25, decay=0.5)
    assert constraint.value[:, 0].tolist() == [1, 0.5]
    assert constraint.nominal_slack[:, 0].tolist() == [0.75 - 0.625, 0.75 - 0.375]
    assert torch.equal(constraint.compute_slack(nominal[:, None]), constraint.nominal_slack)
