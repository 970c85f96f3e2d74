"""Hold the state of a filter and call its back end, on NumPy arrays. This package does not import torch."""

from latentcbf.runtime.filter import RuntimeFilter

__all__ = ["RuntimeFilter"]
