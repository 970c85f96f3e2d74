"""A safety filter learned from camera rollouts and yes/no failure labels.

The exports are imported on first use, so that `latentcbf.runtime` can be imported without torch.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from latentcbf.decision import ChunkDecision, Decision
from latentcbf.runtime.policy import FilteredPolicy

if find_spec("gymnasium"):
    from latentcbf import envs  # noqa: F401 (registers the environments)

if TYPE_CHECKING:
    from latentcbf.data.writer import EpisodeWriter
    from latentcbf.filter import SafetyFilter
    from latentcbf.improved_policy import ImprovedPolicy
    from latentcbf.integrations.gymnasium import SafetyWrapper, VectorSafetyWrapper
    from latentcbf.training_api import train_filter

__all__ = [
    "ChunkDecision",
    "Decision",
    "EpisodeWriter",
    "FilteredPolicy",
    "ImprovedPolicy",
    "SafetyFilter",
    "SafetyWrapper",
    "VectorSafetyWrapper",
    "train_filter",
]


def __getattr__(name: str) -> Any:
    if name == "SafetyFilter":
        if not find_spec("torch"):
            raise ImportError("SafetyFilter requires torch: without it, use latentcbf.runtime.RuntimeFilter.load_onnx")
        from latentcbf.filter import SafetyFilter

        return SafetyFilter
    if name == "train_filter":
        from latentcbf.training_api import train_filter

        return train_filter
    if name == "ImprovedPolicy":
        from latentcbf.improved_policy import ImprovedPolicy

        return ImprovedPolicy
    if name == "EpisodeWriter":
        from latentcbf.data.writer import EpisodeWriter

        return EpisodeWriter
    if name in ("SafetyWrapper", "VectorSafetyWrapper"):
        from latentcbf.integrations import gymnasium

        return getattr(gymnasium, name)
    raise AttributeError(f"module 'latentcbf' has no attribute {name!r}")
