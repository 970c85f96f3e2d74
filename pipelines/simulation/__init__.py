"""Run episodes in an environment."""
