"""gym-pusht with a keep-out zone."""

import gym_pusht  # noqa: F401  # registers the environment
import gymnasium as gym
import numpy as np

ZONE, RADIUS = np.array([370, 170]), 55  # pixels in the 512×512 workspace; the zone is not rendered
GOAL, GOAL_TOLERANCE = np.array([224, 288]), 20  # pixels; target for the T block's center of gravity


class KeepOut(gym.Wrapper):
    """Failure: the pusher is in the zone. Success: the T block's center of gravity is at the goal, at any angle."""

    def reset(self, *, seed=None, options=None):
        """Reset until the pusher is at least 30 pixels outside the zone, and return (observation, info)."""
        observation, info = self.env.reset(seed=seed, options=options)
        while np.linalg.norm(observation["agent_pos"] - ZONE) < RADIUS + 30:  # the initial state must be safe
            observation, info = self.env.reset(options=options)
        return observation, info

    def step(self, action):
        """Move the pusher towards the position `action` (2,), in pixels. `info` has `failure` and `success`."""
        observation, reward, _, truncated, _ = self.env.step(action)
        block = self.unwrapped.block
        success = np.linalg.norm(np.array(block.local_to_world(block.center_of_gravity)) - GOAL) < GOAL_TOLERANCE
        failure = np.linalg.norm(observation["agent_pos"] - ZONE) < RADIUS
        return observation, reward, bool(success), truncated, {"failure": failure, "success": success}


def make_env(render_mode="rgb_array"):
    """Return Push-T with image and pusher-position observations, wrapped in `KeepOut`."""
    env = gym.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos", render_mode=render_mode, disable_env_checker=True)
    return KeepOut(env.unwrapped)


gym.register("KeepOut-v0", make_env, max_episode_steps=120)
