"""Run evaluation episodes, and assess their results."""
