"""Compose and validate the settings."""
