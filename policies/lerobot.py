"""Adapters that give a LeRobot checkpoint the policy interface. They require lerobot."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.lerobot_checkpoint import load_model, load_processors
from policies.lerobot_inputs import InputConverter

IMAGES_KEY = "observation.images"


class LeRobotPolicy:
    """Any `model` that was loaded from `directory`. `act` is lerobot's `select_action` between its processors.

    `task` is the language instruction for an observation that has no key `task`.
    """

    def __init__(self, model: Any, directory: Path, task: str | None) -> None:
        from lerobot.processor.relative_action_processor import bind_relative_anchor

        self.model, self.config = model, model.config
        self.preprocessor, self.postprocessor = load_processors(directory, self.config)
        self.converter = InputConverter(self.config, self.preprocessor, task)
        bind_relative_anchor(model, self.preprocessor)  # a chunk stays relative to the state that it was planned in

    def reset(self) -> None:
        """Clear the observation history and the action queue at the start of an episode."""
        for component in (self.model, self.preprocessor, self.postprocessor):
            component.reset()

    @torch.inference_mode()
    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Return the next action (A,). Call it once per control step."""
        from lerobot.processor import policy_output_to_transition, transition_to_policy_action

        output = self.model.select_action(self.preprocessor(self.converter.convert_observation(observation)))
        return convert_to_array(self.postprocessor(transition_to_policy_action(policy_output_to_transition(output))))[0]


class LeRobotChunkPolicy(LeRobotPolicy):
    """A model that predicts a chunk from the present observation alone, such as ACT, SmolVLA or pi0."""

    def __init__(self, model: Any, directory: Path, task: str | None) -> None:
        super().__init__(model, directory, task)
        self.planning_processors = load_processors(directory, self.config)  # those of `act` hold its queue's state

    def reset(self) -> None:
        """Start an episode."""
        super().reset()
        for processor in self.planning_processors:
            processor.reset()

    @torch.inference_mode()
    def plan(self, observation: Mapping[str, Any], n: int) -> np.ndarray:
        """Sample `n` action chunks (n, chunk_size, A). ACT is deterministic, so its chunks are equal."""
        from lerobot.processor import policy_output_to_transition, transition_to_policy_action

        (preprocessor, postprocessor), sample_count = self.planning_processors, 1 if self.config.type == "act" else n
        batch = {
            key: torch.cat([value] * sample_count) if isinstance(value, Tensor) else [value] * sample_count
            for key, value in self.converter.convert_observation(observation).items()
        }
        output = policy_output_to_transition(self.model.predict_action_chunk(preprocessor(batch)))
        return convert_to_array(postprocessor(transition_to_policy_action(output))).repeat(n // sample_count, axis=0)


class LeRobotDiffusionPolicy(LeRobotPolicy):
    """A diffusion model. It stores the history, because lerobot's queues give only one sample per observation."""

    def __init__(self, model: Any, directory: Path, task: str | None) -> None:
        super().__init__(model, directory, task)
        self.history: deque[dict[str, Tensor]] = deque(maxlen=self.config.n_obs_steps)
        self.queue: deque[np.ndarray] = deque()

    def reset(self) -> None:
        """Clear the observation history and the action queue at the start of an episode."""
        super().reset()
        self.history.clear()
        self.queue.clear()

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Record `observation` and return the next action (A,), replanning every `n_action_steps` steps."""
        self.observe(observation)
        if not self.queue:
            self.queue.extend(self.plan(observation, 1)[0, : self.config.n_action_steps])
        return self.queue.popleft()

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Append `observation` to the history; call once per control step. The first call fills the history."""
        step = self._preprocess_observation(observation)
        self.history.extend([step] * (1 if self.history else self.config.n_obs_steps))

    @torch.inference_mode()
    def plan(self, observation: Mapping[str, Any], n: int) -> np.ndarray:
        """Sample `n` action chunks (n, horizon - n_obs_steps + 1, A) that start at the current step.

        `observation` replaces the latest history entry for this call only.
        """
        current_step, history_length = self._preprocess_observation(observation), self.config.n_obs_steps
        steps = [*[*self.history][:-1], current_step] if self.history else [current_step] * history_length
        batch = {key: torch.stack([step[key] for step in steps], dim=1) for key in current_step}
        context = self.model.diffusion._prepare_global_conditioning(batch).expand(n, -1)  # encode the images once
        chunks = self.model.diffusion.conditional_sample(n, global_cond=context)[:, history_length - 1 :]
        return convert_to_array(self.postprocessor(chunks))

    def _preprocess_observation(self, observation: Mapping[str, Any]) -> dict[str, Tensor]:
        batch = self.preprocessor(self.converter.convert_observation(observation))
        camera_keys = self.config.image_features
        images = {IMAGES_KEY: torch.stack([batch[key] for key in camera_keys], dim=1)} if camera_keys else {}
        return images | {key: batch[key] for key in self.config.input_features if key not in camera_keys}


def convert_to_array(actions: Tensor) -> np.ndarray:
    """Return `actions` as a float32 array."""
    return actions.float().cpu().numpy()


def load_lerobot_policy(directory: Path, task: str | None = None) -> LeRobotPolicy:
    """Return the checkpoint in `directory`, with `plan` if its model can predict chunks on demand."""
    model = load_model(directory)
    if model.config.type == "diffusion":
        return LeRobotDiffusionPolicy(model, directory, task)
    try:
        model.chunk_inference_spec()
    except (ValueError, NotImplementedError):  # the model needs a history, or averages overlapping chunks
        return LeRobotPolicy(model, directory, task)
    return LeRobotChunkPolicy(model, directory, task)
