"""Losses, samplers, the training loop and calibration."""
