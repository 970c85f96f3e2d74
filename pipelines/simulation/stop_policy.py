"""The `stop` baseline: hold position while the margin is below a threshold. It uses no critic."""

from typing import Any

import numpy as np
import torch

from latentcbf import SafetyFilter
from latentcbf.observations import Observation, parse_vector
from world_model.tensor_ops import replace_nonfinite


class StopPolicy:
    """Execute the actions of `policy`, and the hold action instead whenever the margin is below `threshold`.

    `safety_filter` supplies the latent state and the margin, and must not be shared with another running episode.
    After `act`, `nominal` is the policy's action, `margin` is the margin of the present state, and `latents` has the
    latent (1, Z) of each step of the episode.
    """

    nominal: np.ndarray
    margin: float
    latents: list[torch.Tensor]

    def __init__(self, policy: Any, safety_filter: SafetyFilter, threshold: float) -> None:
        self.policy, self.safety_filter, self.threshold = policy, safety_filter, threshold

    def reset(self) -> None:
        """Start an episode."""
        self.policy.reset()
        self.safety_filter.reset()
        self.latents = []

    def act(self, observation: Observation) -> np.ndarray:
        """Return the policy's action or the hold action (A,), in the robot's units."""
        self.safety_filter.observe(observation)
        self.nominal = self.policy.act(observation)
        proposed = parse_vector(self.nominal, (self.safety_filter.spec.action_size,), "the policy's action")
        batch_filter = self.safety_filter.batch_filter
        step = self.safety_filter.step
        with torch.inference_mode():
            state = step.layout.split_array(torch.from_numpy(batch_filter.predict_state()))
            self.latents.append(state.latent.clone())
            self.margin = step.safety_model.margin(state.latent).item()
            if self.margin >= self.threshold:  # false for NaN, which therefore holds position
                action = proposed
            else:
                action = step.normalizer.compute_hold_action(
                    replace_nonfinite(state.previous_action, torch.tensor(proposed))
                )[0].numpy()
        batch_filter.set_commands(action[None])
        return action
