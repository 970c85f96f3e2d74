"""The camera monitor of the pretrained filters."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from latentcbf import SafetyWrapper
from latentcbf.monitors.camera import check_cameras


def test_the_ood_distance_widens_the_exposure_limits_but_a_dark_frame_stays_a_fault(dubins_filter):
    limits = replace(
        dubins_filter.checkpoint.thresholds.cameras, low=[[40, 0]], high=[[100, 50]], intensity_scale=255, black_level=0
    )
    brightness, ood_distance = torch.tensor([[115, 115, 140, 30, 15], [0, 10, 100, 10, 100.0]])
    frames, proprio = [brightness[:, None, None, None].expand(5, 3, 4, 4)], torch.zeros(5, 3)
    check = check_cameras(limits, frames, proprio, proprio, ood_distance[:, None], torch.zeros(5, 2))
    assert check.exposure_fault[:, 0].tolist() == [True, False, True, False, True]


@pytest.mark.parametrize(("task", "camera"), [("dubins", "image"), ("bag", "scene")])
@pytest.mark.parametrize("camera_fault", ["covered", "dim", "glare", "frozen"])
def test_a_camera_fault_lasts_until_the_frames_are_valid(request, load_pretrained, task, camera, camera_fault):
    env, safety_filter = request.getfixturevalue(f"{task}_env"), load_pretrained(task)
    observation, _ = env.reset(seed=0, options={"state": [-1.4, 0, 0]})
    action, causes = np.float32([0] if task == "dubins" else [0.6, 0.6, 0, 0, 0, 0, -1]), []
    for t in range(12):
        frame = observation[camera]
        if t < 3:
            frozen_frame = frame
        faulty_frame = {
            "covered": 0 * frame,
            "dim": frame // 3,
            "glare": 255 - (255 - frame) // 4,
            "frozen": frozen_frame,
        }[camera_fault]
        causes.append(
            safety_filter(observation | {camera: faulty_frame if 3 <= t < 9 else frame}, action, executed=action).cause
        )
        observation, *_ = env.step(action)
    expected = [""] * 2 + ["camera frozen"] * 4 if camera_fault == "frozen" else ["camera covered or badly lit"] * 6
    assert causes == [""] * 3 + expected + [""] * 3


def test_a_stationary_robot_has_no_frozen_camera(bag_env, bag_filter):
    env = SafetyWrapper(bag_env, bag_filter)
    env.reset(seed=0)
    assert {env.step(-np.eye(7)[6])[4]["safety"].status for _ in range(60)} == {"nominal"}
