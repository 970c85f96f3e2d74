"""Compare the learned value with the exact value, for tasks that have one."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latentcbf.models.safety_model import SafetyModel

STATE_SAMPLE_COUNT = 4000
BATCH_SIZE = 256


@torch.no_grad()
def compute_learned_value(env: gym.Env, safety_model: SafetyModel, states: np.ndarray) -> np.ndarray:
    """Return the value (...) of the first observation after resetting `env` to each of `states` (..., S)."""
    model, values, flat_states = safety_model.world_model, [], states.reshape(-1, states.shape[-1])
    for start in range(0, len(flat_states), BATCH_SIZE):
        observations = [
            env.reset(seed=start + i, options={"state": state})[0]
            for i, state in enumerate(flat_states[start : start + BATCH_SIZE])
        ]
        batch = {
            key: torch.from_numpy(np.stack([observation[key] for observation in observations]))
            for key in observations[0]
        }
        values.append(safety_model.compute_value(model.dynamics.create_initial_latent(model.encoder(batch))))
    return torch.cat(values).numpy().reshape(states.shape[:-1])


def compute_value_agreement(env: gym.Env, safety_model: SafetyModel, ground_truth: Any, seed: int) -> dict[str, float]:
    """Return the fractions of random states at which the learned value has the exact sign, and is falsely safe."""
    states = ground_truth.sample(np.random.default_rng(seed), STATE_SAMPLE_COUNT)
    learned, exact = compute_learned_value(env, safety_model, states) > 0, ground_truth(states) > 0
    return {
        "states": STATE_SAMPLE_COUNT,
        "sign_agreement": float((learned == exact).mean()),
        "false_safe": float((learned & ~exact).mean()),
    }
