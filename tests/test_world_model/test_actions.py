"""The normalisation of actions."""

import torch

from world_model.actions import ActionNormalizer
from world_model.spec import RobotSpec

SPEC = RobotSpec({"left": [24, 40], "top": [16, 16], "hand": [9, 9]}, 2, [0.0, -1.0], [10.0, 1.0], [1])


def test_actions_are_scaled_clipped_and_binarized():
    normalizer = ActionNormalizer(SPEC)
    normalized = normalizer.normalize(torch.tensor([[7.5, 0.01], [99, 0]]), torch.zeros(2))
    assert normalized.tolist() == [[0.5, 1], [1, -1]]
    assert normalizer.denormalize(normalized, torch.zeros(2)).tolist() == [[7.5, 1], [10, -1]]


def test_absolute_targets_become_motions_and_back():
    normalizer = ActionNormalizer(
        RobotSpec({}, 1, [0.0], [500.0], [], [0], max_target_delta=[10.0], proprio_to_target=[[2.0, 1]])
    )
    start, targets = normalizer.estimate_initial_action(torch.tensor([50.0])), torch.tensor([[106.0], [106], [96]])
    motions = normalizer.normalize_sequence(targets, start)
    assert start.item() == 101 and motions[:, 0].tolist() == [0.5, 0, -1]
    assert torch.equal(normalizer.denormalize_sequence(motions, start), targets)
