"""A filter with the bag's settings and layer sizes, and with random weights, for a robot with larger inputs."""

from dataclasses import replace

import torch

from latentcbf.config import CameraLimits
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.ood import OodModel
from latentcbf.models.safety_model import SafetyModel
from latentcbf.models.steering import SteeringModel
from world_model.encoder.model import ObservationEncoder
from world_model.model import WorldModel

FRAME_SIZE = [480, 640]


def create_wide_checkpoint(checkpoint, cameras, action_size):
    """Return `checkpoint` for `cameras` and `action_size`. Every monitor runs, and no limit or threshold is reached.

    Its steps are therefore uncorrected, like the bag's median step.
    """
    torch.manual_seed(0)
    original, camera_count = checkpoint.safety_model, len(cameras)
    bounds = {"action_low": [-1.0] * action_size, "action_high": [1.0] * action_size}
    spec = replace(checkpoint.spec, cameras=dict.fromkeys(cameras, FRAME_SIZE), **bounds)
    encoder = ObservationEncoder(**original.world_model.encoder.arguments | {"spec": spec})
    for buffer in encoder.buffers():  # a graph omits an offset of 0 and a scale of 1, which no trained encoder has
        buffer += 0.01 * torch.rand_like(buffer)
    steering = SteeringModel(**original.steering.arguments | {"action_size": action_size})
    steering.is_steered.fill_(True)
    safety_model = SafetyModel(
        WorldModel(original.world_model.dynamics.config, encoder),
        Margin(**original.margin.arguments),
        Critic(**original.critic.arguments | {"action_size": action_size}),
        ValueNetwork(**original.nominal_value.arguments),
        ood_model=OodModel(**original.ood_model.arguments | {"action_size": action_size}),
        steering=steering,
    )
    proprio_range = checkpoint.thresholds.cameras.proprio_range
    limits = CameraLimits([[0, 0]] * camera_count, [[255, 255]] * camera_count, [1e9] * camera_count, proprio_range)
    drift = replace(checkpoint.thresholds.drift, alarm_level=1e9)
    inputs = replace(checkpoint.thresholds.inputs, max_frame_distance={}, min_correction_gains={})
    inputs = replace(inputs, initial_loss_limits=[1e9, 1e9], loss_limits=[1e9, 1e9])
    thresholds = replace(checkpoint.thresholds, value_threshold=-10.0, cameras=limits, drift=drift, inputs=inputs)
    thresholds = replace(thresholds, ood_distance_threshold=1e9)
    return replace(checkpoint, safety_model=safety_model.eval().requires_grad_(False), thresholds=thresholds)
