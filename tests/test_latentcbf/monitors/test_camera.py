"""The camera monitor on synthetic scenes: a square that moves over a uniform background."""

import json

import numpy as np
import pytest
import torch

from latentcbf.config import CameraLimits
from latentcbf.monitors.camera import check_cameras
from latentcbf.training.camera_limits import fit_camera_limits, merge_camera_limits
from world_model.schema import deserialize_config, serialize_config

SCENES = {  # background, foreground, channels, noise
    "white": (255, 0, 3, 0),
    "black": (0, 255, 3, 0),
    "depth_metres": (0.9, 0.6, 1, 0.002),
    "depth_millimetres": (4000, 900, 1, 5),
    "kelvin": (295, 305, 1, 0.03),
    "celsius": (-20, -8, 1, 0.03),
}


def render_episode(scene, positions, size=(24, 40)):
    """Return frames (T, C, h, w) with the square at the column indices `positions`, and proprioception (T, 2)."""
    background, foreground, channel_count, noise = SCENES[scene]
    frames = torch.full((len(positions), channel_count, *size), float(background))
    for frame, position in zip(frames, positions, strict=True):
        frame[:, 4:8, int(position) : int(position) + 4] = foreground
    proprio = torch.tensor([[0, position / 10] for position in positions], dtype=torch.float32)
    return frames + noise * torch.randn_like(frames), proprio


def fit_limits(episodes):
    """Each episode is split into two chunks."""
    return fit_camera_limits([([frames[:5]], proprio[:5]), ([frames[5:]], proprio[5:])] for frames, proprio in episodes)


def run_monitor(limits, frames, proprio, ood_distance=0.0):
    """Return the step indices with an exposure fault, and those with a frozen camera."""
    state, checks = torch.full((1, 2 * len(frames)), torch.nan), []
    for t in range(len(proprio)):
        arguments = proprio[t][None], proprio[max(t - 1, 0)][None], torch.tensor([[ood_distance]]), state
        checks.append(check_cameras(limits, [camera[t][None] for camera in frames], *arguments))
        state = checks[-1].state
    return [t for t, c in enumerate(checks) if c.exposure_fault], [t for t, c in enumerate(checks) if c.frozen]


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("ood_distance", [0.0, 1000.0])
def test_blank_and_frozen_frames_are_faults_and_unchanged_scenes_are_not(scene, ood_distance):
    limits = fit_limits(render_episode(scene, range(20)) for _ in range(10))
    frames, proprio = render_episode(scene, range(20))
    assert run_monitor(limits, [frames], proprio, ood_distance) == ([], [])
    frames[2], frames[4], frames[6] = 0, SCENES[scene][0], frames[6].mean()
    frames[11:15] = frames[10]
    assert run_monitor(limits, [frames], proprio, ood_distance) == ([2, 4, 6], [13, 14])


@pytest.mark.parametrize("scene", SCENES)
def test_the_brightness_slack_is_proportional_to_the_intensity_scale(scene):
    limits = fit_limits(render_episode(scene, range(20)) for _ in range(10))
    frames, proprio = render_episode(scene, range(5))
    intensity_scale = abs(SCENES[scene][0] - SCENES[scene][1])
    frames += intensity_scale * torch.tensor([0, 0.03, 0.1, 0.5, 0])[:, None, None, None]
    assert run_monitor(limits, [frames], proprio)[0] == [2, 3]
    assert run_monitor(limits, [frames], proprio, ood_distance=1000.0)[0] == [3]


def test_cameras_may_differ_in_size_channels_and_units():
    rgb, proprio = render_episode("white", range(20))
    thermal, _ = render_episode("kelvin", range(20), size=(16, 30))
    limits = fit_camera_limits([[([rgb, thermal], proprio)]])
    assert limits.intensity_scale == pytest.approx([255, 10], rel=0.05)
    thermal[3] += 5
    assert run_monitor(limits, [rgb, thermal], proprio) == ([3], [])


def test_a_recorded_frame_without_valid_pixels_does_not_widen_the_limits():
    frames, proprio = render_episode("depth_metres", range(20))
    frames[7] = 0
    assert run_monitor(fit_limits([(frames, proprio)]), [frames], proprio) == ([7], [])


def test_uniform_frames_in_the_data_are_not_faults():
    frames, proprio = render_episode("white", range(30, 45))  # the square leaves the view
    assert run_monitor(fit_limits([(frames, proprio)]), [frames], proprio) == ([], [])


def test_a_robot_that_never_stopped_in_the_data_may_stop():
    limits = fit_limits([render_episode("white", range(20))])
    frames, proprio = render_episode("white", [3, 4, 5, *(5 + 0.01 * np.arange(10))])
    assert run_monitor(limits, [frames], proprio) == ([], [])


def test_repeats_in_a_few_episodes_set_the_motion_threshold():
    slow_positions = [*range(10), *(10 + 0.2 * np.arange(5)), *range(12, 17)]
    episodes = [render_episode("white", slow_positions if index < 3 else range(20)) for index in range(100)]
    episodes = [(frames, 5 * proprio) for frames, proprio in episodes]
    frames, proprio = episodes[0]
    assert run_monitor(fit_limits(episodes), [frames], proprio) == ([], [])


def test_a_camera_that_changes_without_motion_is_frozen_without_motion():
    frames, proprio = render_episode("kelvin", [5] * 20)
    limits = fit_limits([(frames, proprio)])
    frames[11:15] = frames[10]
    assert run_monitor(limits, [frames], proprio) == ([], [13, 14])


def test_limits_keep_their_stored_keys_and_merge_with_those_of_earlier_formats():
    stored = {"low": [[40, 5]], "high": [[100, 50]], "motion": [0.1], "seen": [[0, -1], [0, 1]]}
    earlier = deserialize_config(CameraLimits, stored)
    assert (earlier.motion_threshold, earlier.intensity_scale, earlier.black_level) == ([0.1], 255, 0)
    merged = merge_camera_limits(fit_limits([render_episode("white", range(20))]), earlier)
    content = json.loads(json.dumps(serialize_config(merged)))
    assert content.keys() >= stored.keys() and deserialize_config(CameraLimits, content) == merged
    assert merged.low == [[40, 5]] and merged.intensity_scale == [255]
