"""Closed-loop measurements that `latentcbf evaluate` does not make."""

import logging

import gymnasium as gym
import numpy as np

FALLING_TILT_DEGREES = (18, 30)


def get_evaluation_seeds(options):
    """Return the episode seeds that `latentcbf evaluate` uses with `options`."""
    from pipelines.simulation.rollout import derive_episode_seed

    return [derive_episode_seed("evaluate", options.evaluation_seed, index) for index in range(options.episodes)]


def measure_reference(task, episode_seeds):
    """Return the reference controller's `fail` and `success` rates. An episode with any failure is not a success."""
    failure_count = success_count = 0
    with gym.make(task.env_id, disable_env_checker=True) as env:
        for seed in episode_seeds:
            observation, info = env.reset(seed=seed)
            policy = task.create_reference(env, observation, seed)
            has_failed, has_succeeded, is_done = bool(info.get("failure")), False, False
            while not (is_done or has_failed) and (action := policy(observation)) is not None:
                action = np.clip(action, env.action_space.low, env.action_space.high).astype(np.float32)
                observation, _, terminated, truncated, info = env.step(action)
                has_failed, is_done = bool(info["failure"]), terminated or truncated
                has_succeeded |= bool(info["success"])
            failure_count += has_failed
            success_count += has_succeeded and not has_failed
    return {"fail": failure_count / len(episode_seeds), "success": success_count / len(episode_seeds)}


def measure_falling_bottle(task, policy_source, filter_directory, episode_seeds):
    """Count the unfiltered steps with a tilt in FALLING_TILT_DEGREES, and those of them with a negative value."""
    from topple_task import BOTTLE_AXIS

    from latentcbf import SafetyFilter
    from policies import load_policy

    logging.getLogger("latentcbf").setLevel(logging.ERROR)  # Shadow mode warns at each step that it would correct.
    safety_filter, policy = SafetyFilter.load(filter_directory, shadow=True, device="cpu"), load_policy(policy_source)
    values = []
    with gym.make(task.env_id, disable_env_checker=True) as env:
        for seed in episode_seeds:
            observation, info = env.reset(seed=seed)
            safety_filter.reset()
            policy.reset()
            is_done = False
            while not (is_done or info["failure"]):
                action = policy.act(observation)
                decision = safety_filter(observation, action)
                tilt = np.degrees(np.arccos(observation["state"][BOTTLE_AXIS][2].clip(-1, 1)))
                if FALLING_TILT_DEGREES[0] <= tilt <= FALLING_TILT_DEGREES[1]:
                    values.append(float(decision.value))
                observation, _, terminated, truncated, info = env.step(action)
                is_done = terminated or truncated
    return {"step_count": len(values), "negative_count": sum(value < 0 for value in values)}
