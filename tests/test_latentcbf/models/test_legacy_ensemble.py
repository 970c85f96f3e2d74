"""The dynamics ensemble of stored filters."""

import pytest
import torch

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.legacy_ensemble import DynamicsEnsemble, UncertaintyAwareCritic
from policies import DiffusionPolicy


class AlwaysUnsafeCritic(UncertaintyAwareCritic):
    """Its fallback always turns left, even towards an obstacle."""

    def compute_fallback(self, z):
        return torch.ones(len(z), 1)


def test_avoiding_failure_has_priority_over_the_ensemble_constraint(dubins_env, collect_episode):
    checkpoint = FilterCheckpoint.load("pretrained:dubins")
    safety_model, size = checkpoint.safety_model, checkpoint.safety_model.world_model.feature_size
    safety_model.ensemble, safety_model.ensemble_critic = (
        DynamicsEnsemble(size, 1, 2, 8, 2),
        AlwaysUnsafeCritic(safety_model.world_model.latent_size, 8, 1),
    )
    safety_model.ensemble.threshold.fill_(1e-9)  # every state is out of distribution
    filtered = FilteredPolicy(DiffusionPolicy.load("pretrained:dubins"), SafetyFilter(checkpoint), lookahead=False)
    for y in (-0.3, 0, 0.3, 0.6):
        assert collect_episode(dubins_env, filtered, 0, {"state": [-1.1, y, 0]}, 50).outcome != "fail"
        assert filtered.decision.status == "fallback"


def test_the_ensemble_bound_decreases_linearly_with_the_disagreement():
    """The two members predict ±sin(z), so the disagreement is |sin(z)|."""
    ensemble = DynamicsEnsemble(1, 1, member_count=2, width=4, prior_scale=1).requires_grad_(False)
    ensemble.prior_input.weight[:, 0, 0], ensemble.prior.weight[:, 0, 0] = 1, torch.tensor([1, -1])
    ensemble.threshold.fill_(0.25)
    bounds = ensemble(torch.tensor([[0], [0.125], [-0.25], [0.9]]).asin())
    assert bounds.tolist() == pytest.approx([1, 0.5, 0, -1], abs=1e-4)
