"""Train a small LeRobot ACT policy on scripted Dubins demonstrations, and save it as a LeRobot checkpoint.

python benchmarks/train_act.py runs/act
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
from tqdm import trange

from latentcbf.envs.dubins_drivers import demonstrate
from pipelines.distributed.devices import configure_allocator
from pipelines.simulation.rollout import derive_episode_seed

CHUNK_SIZE, BATCH_SIZE, LEARNING_RATE = 16, 32, 3e-4
IMAGE_KEY, STATE_KEY = "observation.images.image", "observation.state"


def collect_demonstrations(episode_count: int) -> dict[str, torch.Tensor]:
    """Return each step's frame, state and action chunk. A chunk is padded with the episode's last action."""
    env, observations, chunks = gym.make("latentcbf/Dubins-v0"), [], []
    for index in range(episode_count):
        seed = derive_episode_seed("demos", 0, index)
        (observation, _), actions = env.reset(seed=seed, options={"anywhere": 0.6}), []
        for action in demonstrate(env.unwrapped, np.random.default_rng(seed), index):
            observations.append(observation)
            actions.append(action)
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
        steps = np.arange(len(actions))[:, None] + np.arange(CHUNK_SIZE)
        chunks.extend(np.take(actions, steps, axis=0, mode="clip"))
    return {
        IMAGE_KEY: torch.tensor(np.stack([step["image"] for step in observations])).permute(0, 3, 1, 2) / 255,
        STATE_KEY: torch.tensor(np.stack([step["proprio"] for step in observations])),
        "action": torch.tensor(np.stack(chunks)).float(),
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--episodes", type=int, default=400)
parser.add_argument("--steps", type=int, default=600)
arguments = parser.parse_args()
configure_allocator()
torch.manual_seed(0)

data = collect_demonstrations(arguments.episodes)
statistics = {
    IMAGE_KEY: {"mean": data[IMAGE_KEY].mean(0), "std": data[IMAGE_KEY].std((0, 2, 3))[:, None, None]},
    STATE_KEY: {"mean": data[STATE_KEY].mean(0), "std": data[STATE_KEY].std(0)},
    "action": {"mean": data["action"].mean((0, 1)), "std": data["action"].std((0, 1))},
}
config = ACTConfig(
    input_features={
        IMAGE_KEY: PolicyFeature(FeatureType.VISUAL, tuple(data[IMAGE_KEY].shape[1:])),
        STATE_KEY: PolicyFeature(FeatureType.STATE, tuple(data[STATE_KEY].shape[1:])),
    },
    output_features={"action": PolicyFeature(FeatureType.ACTION, (1,))},
    chunk_size=CHUNK_SIZE,
    n_action_steps=4,
    dim_model=64,
    n_heads=4,
    dim_feedforward=128,
    n_encoder_layers=1,
    pre_norm=True,
    dropout=0.0,
    use_vae=False,
    pretrained_backbone_weights=None,
    device="cpu",
)
policy, (preprocessor, postprocessor) = ACTPolicy(config), make_pre_post_processors(config, dataset_stats=statistics)
optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, arguments.steps, pct_start=0.1)
for _ in (progress := trange(arguments.steps, mininterval=5)):
    rows = torch.randint(len(data["action"]), (BATCH_SIZE,))
    batch = preprocessor({key: values[rows] for key, values in data.items()})
    loss, _ = policy(batch | {"action_is_pad": torch.zeros(BATCH_SIZE, CHUNK_SIZE, dtype=torch.bool)})
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    progress.set_postfix(loss=loss.item(), refresh=False)
for component in (policy, preprocessor, postprocessor):
    component.save_pretrained(arguments.output_directory)
