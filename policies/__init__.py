"""Nominal policies: a diffusion policy, a LeRobot adapter and a loader for user-defined policies."""

from policies.diffusion import DiffusionConfig, DiffusionPolicy
from policies.loading import load_policy

__all__ = ["DiffusionConfig", "DiffusionPolicy", "load_policy"]
