"""Record the pretrained bag policy as a robomimic HDF5 file, with a CSV file of labels beside it.

python benchmarks/log_rollouts.py arm.hdf5 300
"""

import argparse
from pathlib import Path

import gymnasium as gym
import h5py

from latentcbf.data.labels import write_labels
from latentcbf.data.spec_inference import RobotConfig
from pipelines.simulation.environment import build_robot_spec
from pipelines.simulation.exploration import PerturbedPolicy, PolicyProfile
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from policies import load_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path)
parser.add_argument("episodes", type=int)
parser.add_argument("--disturbed", action="store_true", help="perturb the policy in every second episode")
arguments = parser.parse_args()

env, policy, labels = gym.make("latentcbf/BagLift-v0"), load_policy("pretrained:bag"), {}
spec = build_robot_spec(env, RobotConfig())
profile = PolicyProfile.from_policy(env, spec, policy, 1000, None) if arguments.disturbed else None
with h5py.File(arguments.path, "w-") as file:
    for index in range(arguments.episodes):
        seed = derive_episode_seed("rollouts", 1000, index)
        episode_policy = PerturbedPolicy(policy, spec, profile, seed) if profile and index % 2 else policy
        episode, demo = run_episode(env, spec, episode_policy, seed).episode, file.create_group(f"data/demo_{index}")
        demo["actions"], labels[index] = episode.actions, episode.first_failure
        for key, array in episode.observations.items():
            demo.create_dataset(f"obs/{key}", data=array[:-1], compression="lzf")
            demo.create_dataset(f"next_obs/{key}", data=array[1:], compression="lzf")
write_labels(arguments.path.with_suffix(".csv"), labels)
