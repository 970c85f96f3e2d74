"""Observations to state features."""
