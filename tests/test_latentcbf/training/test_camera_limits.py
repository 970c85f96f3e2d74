"""A corrupt episode must not widen the limits of the camera monitor."""

import pytest
import torch

from latentcbf.training.camera_limits import fit_camera_limits

CORRUPTIONS = {
    "black": lambda frames: 0 * frames,
    "white": lambda frames: 0 * frames + 255,
    "dark": lambda frames: 3 * torch.rand_like(frames),
    "noise": lambda frames: 255 * torch.rand_like(frames).round(),
    "frozen": lambda frames: frames[:1].expand_as(frames),
    "one black frame": lambda frames: frames * (torch.arange(12) != 5)[:, None, None, None],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_episode_leaves_the_limits_unchanged(corruption):
    episodes, proprio = [*(80 + 120 * torch.rand(8, 12, 3, 8, 8))], torch.arange(24.0).reshape(12, 2) / 20
    expected, actual = (
        fit_camera_limits([([frames], proprio)] for frames in episodes + extra)
        for extra in ([], [CORRUPTIONS[corruption](episodes[0])])
    )
    assert (actual.low, actual.high) == (expected.low, expected.high)
    assert actual.motion_threshold == pytest.approx(expected.motion_threshold)
