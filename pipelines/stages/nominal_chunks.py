"""Query a given policy at the states of episodes that another policy may have recorded."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from latentcbf.data.episode import Episode
from latentcbf.observations import parse_vector
from latentcbf.training.nominal_actions import NominalChunks
from pipelines.console import track_progress
from pipelines.engine.context import StageContext
from pipelines.errors import wrap_usage_errors
from pipelines.stages.inputs import list_loaders
from policies import load_policy
from world_model.actions import ActionNormalizer
from world_model.model import load_encoder
from world_model.spec import RobotSpec

CHUNK_COUNT = 4000  # approximate total, independent of the size of the dataset
HISTORY_LENGTH = 4  # observations that the policy receives before each query


def query_policy(context: StageContext) -> None:
    """Write `plans/`: the policy's normalised action chunks at random steps of the training episodes."""
    config, run = context.config, context.run
    spec, episodes = load_encoder(run.get_directory("vision")).spec, list_loaders(run, "train")
    normalizer, rng, start, rows, chunks = ActionNormalizer(spec), np.random.default_rng(config.seed), 0, [], []
    with wrap_usage_errors():
        policy = load_policy(run.policy_source)
        for load in track_progress(episodes, "plans"):
            episode = load()
            for t in rng.permutation(len(episode))[: -(-CHUNK_COUNT // len(episodes))].tolist():
                previous_action = (
                    episode.actions[t - 1]
                    if t
                    else normalizer.estimate_initial_action(torch.tensor(episode.observations["proprio"][0]))
                )
                rows.append(start + t)
                chunks.append(
                    normalizer.normalize_sequence(
                        sample_chunk(policy, episode, t, spec), torch.as_tensor(previous_action)
                    )
                )
            start += len(episode)
    NominalChunks(torch.tensor(rows), torch.stack(chunks)).save(context.output_directory / "plans.safetensors")


def sample_chunk(policy: Any, episode: Episode, t: int, spec: RobotSpec) -> torch.Tensor:
    """Return the actions (T, A) of `policy` at step `t` of `episode`, in the robot's units."""
    policy.reset()
    observation = restore_observation(episode, t, spec)
    if hasattr(policy, "observe"):
        for step in range(max(t - HISTORY_LENGTH, 0), t + 1):
            policy.observe(restore_observation(episode, step, spec))
    chunk = policy.plan(observation, 1)[0] if hasattr(policy, "plan") else [policy.act(observation)]
    actions = torch.tensor(
        np.stack([parse_vector(action, (spec.action_size,), "the policy's action") for action in chunk])
    )
    if not actions.isfinite().all():
        raise ValueError(
            f"the policy's action must be finite, got {actions.tolist()} in episode {episode.name} at step {t}"
        )
    return actions


def restore_observation(episode: Episode, t: int, spec: RobotSpec) -> dict[str, np.ndarray]:
    """Return the observation at step `t`, with frames at camera resolution and with the dataset's keys added."""
    observation = {key: array[t] for key, array in episode.observations.items()}
    for key, size in spec.cameras.items():
        frame = torch.from_numpy(observation[key]).permute(2, 0, 1)[None]
        observation[key] = F.interpolate(frame, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
    return {keys[0]: observation[key] for key, keys in spec.source_keys.items() if len(keys) == 1} | observation
