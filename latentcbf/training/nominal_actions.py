"""The nominal policy's next actions, from states of the training data."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from latentcbf.data.files import load_tensors, save_tensors
from latentcbf.training.feature_dataset import FeatureDataset


class NominalChunks(NamedTuple):
    """Action chunks that a policy proposed in recorded states, which another policy may have reached."""

    rows: Tensor  # (M,) of the training data
    actions: Tensor  # (M, T, A), normalised

    def save(self, path: Path) -> None:
        """Write the chunks to the safetensors file `path`."""
        save_tensors(self._asdict(), path)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        """Read the chunks from `path` to `device`."""
        return cls(**{name: tensor.to(device) for name, tensor in load_tensors(path).items()})


class NominalActions:
    """Sequences of `horizon` nominal actions that start at `rows` of `data`: the `chunks`, or else recorded actions."""

    def __init__(self, data: FeatureDataset, horizon: int, chunks: NominalChunks | None = None) -> None:
        self.data, self.steps, self.chunks = data, torch.arange(horizon, device=data.device), chunks
        self.rows = chunks.rows if chunks else (data.nominal & (data.remaining >= horizon)).nonzero()[:, 0]

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Return the actions (B, horizon, A) from `rows[indices]`. A short chunk repeats its last action."""
        if self.chunks:
            return self.chunks.actions[indices[:, None], self.steps.clamp(max=self.chunks.actions.shape[1] - 1)]
        return self.data.actions[self.rows[indices, None] + self.steps]
