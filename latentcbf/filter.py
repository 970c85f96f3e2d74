"""Load a filter checkpoint, and compile it for one robot."""

from pathlib import Path
from typing import Any, Self

import torch

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.backends.tensor_filter import TensorFilter
from latentcbf.config import FILTER_KEYS
from latentcbf.control.step import FilterStep
from latentcbf.models.checkpoint import FilterCheckpoint, resolve_filter_directory
from latentcbf.runtime.filter import RuntimeFilter

GRAPH_DIRECTORY_NAME = "graphs"


class SafetyFilter(RuntimeFilter):
    """A `RuntimeFilter` that runs the networks of `checkpoint`.

    `device` is "cpu" or a CUDA device; by default it is a GPU if one is available and the networks are large.
    `graph_directory` holds stored graphs. The other `options` are those of `RuntimeFilter`.
    """

    def __init__(
        self,
        checkpoint: FilterCheckpoint,
        device: str | None = None,
        graph_directory: Path | None = None,
        **options: Any,
    ) -> None:
        self.checkpoint, self.step = checkpoint, FilterStep.from_checkpoint(checkpoint)
        backend = CompiledStep(self.step, checkpoint.lookahead, device=device, graph_directory=graph_directory)
        super().__init__(backend, **options)

    @classmethod
    def load(cls, source: str | Path, *, risk: float | None = None, **settings: Any) -> Self:
        """Load a filter.

        Args:
            source: A `filter/` directory, or `pretrained:<task>`.
            risk: Sets ε to the lowest threshold on the calibration curve whose failure bound is at most `risk`.
            settings: `mode`, `decay`, `jolt`, `weights`, `locked`, `drift` and `delay` replace the stored settings.
                `budget`, `clock`, `shadow`, `log` and `device` are passed to the constructor.
        """
        overrides = {key: settings.pop(key) for key in FILTER_KEYS if key in settings}
        graph_directory = resolve_filter_directory(source) / GRAPH_DIRECTORY_NAME
        with torch.device("cpu"):  # whatever default device the caller has set
            checkpoint = FilterCheckpoint.load(source).select_risk(risk)
            return cls(checkpoint.override_keys(overrides), graph_directory=graph_directory, **settings)

    def create_tensor_filter(self, batch_size: int, device: str | torch.device) -> TensorFilter:
        """Compile this filter's step for `batch_size` robots whose observations and actions are tensors on `device`."""
        return TensorFilter(self.step, batch_size, device)


def store_graphs(directory: Path) -> None:
    """Trace the filter in `directory` and store its graphs there, so that `SafetyFilter.load` does not trace it."""
    checkpoint = FilterCheckpoint.load(directory)
    backend = CompiledStep(FilterStep.from_checkpoint(checkpoint), checkpoint.lookahead, device="cpu")
    backend.save_graphs(directory / GRAPH_DIRECTORY_NAME)
