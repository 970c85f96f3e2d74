"""Predict and update the latent state."""
