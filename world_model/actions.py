"""Conversion between the robot's action units and the normalised actions of the networks."""

import torch
from torch import Tensor, nn

from world_model.spec import RobotSpec
from world_model.tensor_ops import replace_nonfinite


class ActionNormalizer(nn.Module):
    """Maps actions (..., A) in the robot's units to [-1, 1].

    An absolute target is normalised as its change from the `previous` target. Every normalised action is therefore a
    motion, and is no larger than the motions in the training data.
    """

    low: Tensor
    high: Tensor
    widened: Tensor  # velocities whose stored bounds exclude 0
    midpoint: Tensor
    scale: Tensor  # the robot's units in one normalised unit
    binary: Tensor
    absolute: Tensor
    proprio_to_target: Tensor

    def __init__(self, spec: RobotSpec) -> None:
        super().__init__()
        low, high = torch.tensor([spec.action_low, spec.action_high], dtype=torch.float32)
        scale, proprio_to_target = (high - low) / 2, torch.full((spec.action_size, spec.proprio_size + 1), torch.nan)
        if spec.max_target_delta:
            scale[spec.absolute_actions] = torch.tensor(spec.max_target_delta).float()
        if spec.proprio_to_target:
            proprio_to_target[spec.absolute_actions] = torch.tensor(spec.proprio_to_target).float()
        # The networks were trained with the midpoint and scale of the stored bounds, even if those exclude 0.
        command_spec = spec.include_zero_velocity()
        command_low, command_high = torch.tensor([command_spec.action_low, command_spec.action_high]).float()
        is_constant = low == high  # in a stored filter: the robot has never received another value
        command_low, command_high = (torch.where(is_constant, low, bound) for bound in (command_low, command_high))
        self._has_widened_bounds = command_spec != spec
        buffers = {
            "low": command_low,
            "high": command_high,
            "widened": (command_low < low) | (command_high > high),
            "midpoint": (low + high) / 2,
            "scale": torch.where(scale > 0, scale, 1),  # a constant dimension has no range
            "binary": torch.tensor(spec.create_mask(spec.binary_actions)),
            "absolute": torch.tensor(spec.create_mask(spec.absolute_actions)),
            "proprio_to_target": proprio_to_target,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def project_action(self, action: Tensor) -> Tensor:
        """Return the normalised `action` as it is executed: within [-1, 1], with binary dimensions at ±1."""
        return torch.where(self.binary, torch.where(action > 0, 1.0, -1.0), action.clamp(-1, 1))

    def clip(self, action: Tensor) -> Tensor:
        """Clip `action`, in the robot's units, to the bounds."""
        return action.maximum(self.low).minimum(self.high)

    def normalize(self, action: Tensor, previous: Tensor) -> Tensor:
        """Normalise `action`, which follows the action `previous`. Both are in the robot's units."""
        return self.project_action((self.clip(action) - self._get_origin(previous)) / self.scale)

    def denormalize(self, action: Tensor, previous: Tensor) -> Tensor:
        """Convert the normalised `action` to the robot's units, which `previous` is in."""
        command = self.clip(self._get_origin(previous) + action * self.scale)
        if self._has_widened_bounds:  # the velocity 0 is normalised to the nearest stored bound, which must return to 0
            is_hold = (action - self.project_action(-self.midpoint / self.scale)).abs() < 1e-6
            command = torch.where(is_hold & self.widened, 0, command)
        return command

    def normalize_sequence(self, actions: Tensor, previous: Tensor) -> Tensor:
        """Normalise consecutive `actions` (..., T, A). `previous` (A,) precedes them, and is NaN where unknown."""
        first = replace_nonfinite(previous, actions[..., :1, :])
        return self.normalize(actions, self.clip(torch.cat([first, actions[..., :-1, :]], dim=-2)))

    def denormalize_sequence(self, actions: Tensor, previous: Tensor) -> Tensor:
        """Convert consecutive normalised `actions` (T, A) to the robot's units."""
        return torch.stack([previous := self.denormalize(action, previous) for action in actions])

    def is_within_limits(self, action: Tensor, previous: Tensor) -> Tensor:
        """Return (B, 1): whether `action` is within the bounds and changes no target by more than its scale."""
        excess = (action - self.clip(action)).abs()
        excess = torch.where(self.absolute, excess + ((action - previous).abs() - self.scale).relu(), excess)
        return excess.sum(dim=1, keepdim=True) == 0

    def compute_hold_action(self, previous: Tensor) -> Tensor:
        """Return the action that holds position: zero velocities, and the targets and binary states of `previous`."""
        return self.clip(torch.where(self.absolute | self.binary, previous, torch.zeros_like(previous)))

    def estimate_initial_action(self, proprio: Tensor) -> Tensor:
        """Return the action (..., A) that holds the robot at `proprio` (..., P), with NaN where it is unknown."""
        weights, offsets = self.proprio_to_target[:, :-1], self.proprio_to_target[:, -1]
        targets = (proprio[..., None, :] * weights).sum(dim=-1) + offsets
        return torch.where(self.absolute | self.binary, targets, torch.zeros_like(targets))

    def _get_origin(self, previous: Tensor) -> Tensor:
        return torch.where(self.absolute, previous, self.midpoint)
