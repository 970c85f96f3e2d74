"""Reference controllers, which read the simulator's state and show that a task can be completed safely.

A reference controller is a function `(env, observation, seed)`, called after each reset. It returns that episode's
policy, a function from an observation to an action, or to None when its script has ended.
"""

import pkgutil

import numpy as np


def load_reference(function_name, env, observation, seed):
    """Return the reference controller with the import path `function_name`."""
    return pkgutil.resolve_name(function_name)


def create_bag_reference(env, observation, seed):
    """Grasp the bag at an offset that does not spill it, and lift it."""
    from latentcbf.envs.bag_drivers import SAFE, lift

    actions = lift(env.unwrapped, np.random.default_rng(seed), SAFE)
    return lambda observation: next(actions, None)


def create_scripted_reference(script_name, env, observation, seed):
    """Follow the scripted policy with the import path `script_name`."""
    actions = pkgutil.resolve_name(script_name)(env.unwrapped, np.random.default_rng(seed), 0)
    return lambda observation: next(actions, None)


def create_dubins_reference(env, observation, seed, candidate_count=1024, horizon=150):
    """Simulate routes through two random waypoints, and follow the successful one with the largest clearance."""
    from latentcbf.envs.dubins import (
        ARENA,
        GOAL_RADIUS,
        MAX_TURN,
        compute_signed_distance,
        integrate_dynamics,
        wrap_angle,
    )

    goal, indices = env.unwrapped.goal, np.arange(candidate_count)
    routes = np.random.default_rng(seed).uniform(-ARENA, ARENA, (candidate_count, 3, 2))
    routes[:, -1] = goal
    states = np.tile(env.unwrapped.state, (candidate_count, 1))
    waypoint_indices, has_arrived = np.zeros(candidate_count, int), np.zeros(candidate_count, bool)
    min_clearances, turn_rates = np.full(candidate_count, np.inf), []
    for _ in range(horizon):
        offsets = routes[indices, waypoint_indices] - states[:, :2]
        turn_rates.append((8 * wrap_angle(np.arctan2(*offsets.T[::-1]) - states[:, 2])).clip(-MAX_TURN, MAX_TURN))
        waypoint_indices = np.minimum(waypoint_indices + (np.linalg.norm(offsets, axis=1) < 0.4), 2)
        states = integrate_dynamics(states, turn_rates[-1])
        clearances = np.minimum(compute_signed_distance(states), ARENA - np.abs(states[:, :2]).max(axis=1))
        min_clearances = np.where(has_arrived, min_clearances, np.minimum(min_clearances, clearances))
        has_arrived |= np.linalg.norm(states[:, :2] - goal, axis=1) < 0.95 * GOAL_RADIUS
    best_index = np.where(has_arrived, min_clearances, -np.inf).argmax()
    actions = iter(np.array(turn_rates)[:, best_index, None])
    return lambda observation: next(actions, None)


def create_pusht_reference(env, observation, seed, clearance=12):
    """Follow the example's policy, with each target projected to at least `clearance` pixels outside the zone."""
    from keep_out import RADIUS, ZONE
    from policy import act

    def compute_action(observation):
        offset = act(observation) - ZONE
        return ZONE + offset * max(1, (RADIUS + clearance) / np.linalg.norm(offset))

    return compute_action
