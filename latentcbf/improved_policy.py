"""The policy that `latentcbf improve` writes: an actor on a world model's features, over an optional base policy."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from latentcbf.models.actor import Actor
from latentcbf.observations import Observation, parse_observation, parse_vector
from world_model.model import WorldModel
from world_model.tensor_ops import replace_nonfinite

MAX_BACKGROUND_FRAMES = 10  # evenly spaced over the episode


class FeatureTracker:
    """Converts one episode's observations to state features, and between its normalised actions and commands.

    Attributes:
        background: The frame features (1, H) of the per-pixel median of the episode's frames so far.
    """

    background: Tensor

    def __init__(self, world_model: WorldModel) -> None:
        self.encoder, self.normalizer, self.spec = world_model.encoder, world_model.action_normalizer, world_model.spec
        self.reset()

    def reset(self) -> None:
        """Start an episode."""
        self.frame_features: Tensor | None = None
        self.sampled_frames: list[list[Tensor]] = []
        self.step_count, self.sample_interval = 0, 1
        self.previous_command = self.normalizer.midpoint  # the caller overwrites it if another command is executed

    def encode_observation(self, observation: Observation) -> Tensor:
        """Return the state features (1, F) of the episode's next `observation`."""
        arrays = {key: torch.tensor(array)[None] for key, array in parse_observation(observation, self.spec)[0].items()}
        frames = self.encoder.resize_frames(arrays)
        frame_features = self.encoder.encode_frames(frames, arrays["proprio"])
        if self.step_count % self.sample_interval == 0:
            self._update_background(frames, torch.zeros_like(arrays["proprio"]))
        self.step_count += 1
        if self.frame_features is None:
            initial_command = self.normalizer.estimate_initial_action(arrays["proprio"][0])
            self.frame_features = frame_features
            self.previous_command = replace_nonfinite(initial_command, self.normalizer.midpoint)
        change, self.frame_features = frame_features - self.frame_features, frame_features
        return self.encoder.encode_state(frame_features, change)

    def _update_background(self, frames: list[Tensor], proprio: Tensor) -> None:
        self.sampled_frames.append(frames)
        if len(self.sampled_frames) > MAX_BACKGROUND_FRAMES:
            self.sampled_frames, self.sample_interval = self.sampled_frames[::2], 2 * self.sample_interval
        medians = [torch.stack(camera).median(dim=0).values for camera in zip(*self.sampled_frames, strict=True)]
        self.background = self.encoder.encode_frames(medians, proprio)

    def create_command(self, action: Tensor) -> np.ndarray:
        """Return the command (A,), in the robot's units, for the normalised `action` (A,)."""
        action = self.normalizer.project_action(action)
        self.previous_command = self.normalizer.denormalize(action, self.previous_command)
        return self.previous_command.numpy()


class ImprovedPolicy:
    """Has `reset()` and `act(observation)`, as `base_policy` must.

    Attributes:
        base_action: The base policy's normalised action (A,) in the last call of `act`, or 0 without one.
        action_origin: The command (A,) that preceded it, which an absolute target is normalised against.
    """

    base_action: Tensor
    action_origin: Tensor

    def __init__(self, world_model: WorldModel, actor: Actor, base_policy: Any = None) -> None:
        self.world_model, self.actor, self.base_policy = world_model, actor, base_policy
        self.tracker = FeatureTracker(world_model)

    @classmethod
    def load(cls, directory: Path, base_policy: Any = None) -> Self:
        """Load the networks that `save` wrote to `directory`."""
        world_model = WorldModel.load(directory / "world_model")
        return cls(world_model, Actor.load(directory / "actor", world_model), base_policy)

    def save(self, directory: Path) -> None:
        """Write the networks to `directory`. The base policy is not included."""
        self.world_model.save(directory / "world_model")
        self.actor.save(directory / "actor", self.world_model)

    def reset(self) -> None:
        """Start an episode."""
        self.tracker.reset()
        if self.base_policy:
            self.base_policy.reset()

    @torch.no_grad()
    def act(self, observation: Observation, noise: Tensor | float = 0) -> np.ndarray:
        """Return the command (A,), in the robot's units. `noise` is added to the normalised action."""
        tracker = self.tracker
        features, self.base_action = tracker.encode_observation(observation), torch.zeros(tracker.spec.action_size)
        self.action_origin = tracker.previous_command
        if self.base_policy:
            command = parse_vector(
                self.base_policy.act(observation), (tracker.spec.action_size,), "the policy's action"
            )
            self.base_action = tracker.normalizer.normalize(torch.from_numpy(command), tracker.previous_command)
        state = self.actor.create_state(features, tracker.background)
        return tracker.create_command(self.actor(state, self.base_action[None])[0].clamp(-1, 1) + noise)
