"""Estimate the first failed step of episodes that have only an outcome, or no label."""
