"""Action bounds and target scales, which outliers must not set."""

import numpy as np
import pytest
import torch

from latentcbf.data.action_limits import fit_action_bounds, fit_target_scales
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Episode
from world_model.actions import ActionNormalizer
from world_model.spec import RobotSpec


def fit_bounds(actions, absolute=(), **declared):
    spec = RobotSpec({}, 0, actions.min(axis=(0, 1)).tolist(), actions.max(axis=(0, 1)).tolist(), [], [*absolute])
    spec = fit_action_bounds(spec, ActionDeclaration(**declared), [*actions])
    return [*spec.action_low, *spec.action_high]


@pytest.mark.parametrize(("index", "value"), [((2, 5), 1000), ((2, 5), -5), (2, 300), ((slice(3), 5), 50)])
def test_outliers_do_not_set_the_bounds(index, value):
    actions = np.random.default_rng(0).uniform(-1, 1, (16, 12, 1))
    actions[index] = value
    assert fit_bounds(actions) == pytest.approx([-1, 1], abs=0.05)
    assert fit_bounds(actions, low=[-0.5], high=[1000]) == [-0.5, 1000]


def test_a_rarely_used_dimension_keeps_its_range():
    actions = np.zeros((16, 12, 1))
    actions[3, 4:8] = 0.5
    assert fit_bounds(actions) == [0, 0.5]


def test_only_velocity_bounds_are_widened_to_zero():
    actions = np.tile(np.linspace([0.4, -2, 10], [1, -1, 20], 12), (4, 1, 1))
    assert fit_bounds(actions, absolute=[2]) == [0, -2, 10, 1, 0, 20]


def test_a_stored_filter_holds_at_zero_and_keeps_its_normalization():
    normalizer, previous = ActionNormalizer(RobotSpec({}, 0, [0.5, -2], [1.0, -1], [])), torch.tensor([[1.0, -2]])
    hold_action = normalizer.compute_hold_action(previous)
    assert hold_action.tolist() == [[0, 0]] and normalizer.is_within_limits(hold_action, previous)
    assert normalizer.denormalize(normalizer.normalize(hold_action, previous), previous).tolist() == [[0, 0]]
    assert normalizer.denormalize(torch.zeros(1, 2), previous).tolist() == [[0.75, -1.5]]


@pytest.mark.parametrize("outlier", [None, 1000.0, 0.0])
def test_target_scales_ignore_an_outlier(outlier):
    positions = np.sin(0.15 * np.arange(41)[:, None] + np.arange(16)[:, None, None])
    actions = 50 + 40 * positions[:, 1:]
    if outlier is not None:
        actions[1, 3] = outlier
    episodes = [Episode({"proprio": x}, a, np.zeros(41, bool)) for x, a in zip(positions, actions, strict=True)]
    spec = fit_target_scales(RobotSpec({}, 1, [10], [90], [], [0]), episodes)
    assert spec.max_target_delta == pytest.approx([6], abs=0.01)
    assert spec.proprio_to_target[0] == pytest.approx([40, 50])
