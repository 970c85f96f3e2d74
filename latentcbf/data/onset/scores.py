"""Score frames by their similarity to failed frames, with ridge regression that is cross-validated over episodes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from latentcbf.data.onset.features import EpisodeFeatures

FOLD_COUNT, RIDGE = 4, 1e-3
POSITIVE_WEIGHT = 0.3  # of all failed examples together; the frames that are known to be safe have a total of 1
WITNESS_ITERATIONS = 5
BOUNDARY_STEPS = 0.5  # the width of the sigmoid that replaces a step label as the regression target


class FrameScorer:
    """Fits scores that are near 0 on safe frames and near 1 on failed ones. No episode is scored by its own label.

    Every frame of the episodes `safe_indices` is safe, and so is the first frame of those in `failing_indices`.
    """

    def __init__(
        self, features: Sequence[EpisodeFeatures], safe_indices: list[int], failing_indices: list[int]
    ) -> None:
        self.values, self.safe_indices, self.failing_indices = (
            [x.values for x in features],
            safe_indices,
            failing_indices,
        )
        self.folds = {index: rank % FOLD_COUNT for rank, index in enumerate(failing_indices + safe_indices)}
        self.safe_moments = sum(
            weight * self._compute_moments({index: (self.values[index][rows], 0.0, 1.0) for index in indices})
            for weight, indices, rows in ((1, safe_indices, slice(None)), (0.1, failing_indices, slice(1)))
        )

    def _compute_moments(self, examples: Mapping[int, tuple[Tensor, Tensor | float, Tensor | float]]) -> Tensor:
        """Return the weighted mean of xᵀ[x, y], (folds, F, F + 1), over the `examples` outside each fold.

        `examples` maps an episode's index to its features x (S, F), targets y and weights.
        """
        size = self.values[0].shape[1]
        sums, totals = torch.zeros(FOLD_COUNT, size, size + 1), torch.zeros(FOLD_COUNT, 1, 1)
        for index, (values, targets, weights) in examples.items():
            ones = torch.ones(len(values))
            sums[self.folds[index]].addmm_(values.T * weights, torch.column_stack([values, targets * ones]))
            totals[self.folds[index]] += (weights * ones).sum()
        return (sums.sum(dim=0) - sums) / (totals.sum() - totals).clamp(min=1e-3)

    def _fit_scores(self, moments: Tensor) -> list[Tensor]:
        """Return the scores (S,) of every episode. An unlabelled episode gets the mean over the folds."""
        moments = self.safe_moments + moments
        weights = torch.linalg.solve(moments[..., :-1] + RIDGE * torch.eye(moments.shape[1]), moments[..., -1])
        mean_weights = weights.mean(dim=0)
        return [
            values @ (weights[self.folds[index]] if index in self.folds else mean_weights)
            for index, values in enumerate(self.values)
        ]

    def fit_failed_rows(self, rows: Mapping[int, slice | np.ndarray]) -> list[Tensor]:
        """Return scores that are learned from the failed `rows` of some episodes."""
        examples = {index: (self.values[index][rows[index]], 1.0, 1.0) for index in rows}
        return self._fit_scores(POSITIVE_WEIGHT * self._compute_moments(examples))

    def fit_outcomes(self) -> list[Tensor]:
        """Return scores that are learned from the outcomes alone.

        The cause of a failure separates the outcomes earlier than the failure does, so the failed examples are the
        last frames of the failing episodes. Only if those separate the outcomes much worse, because the failure is over
        by then, multiple-instance learning selects the highest-scoring frame of each failing episode instead.
        """
        final_scores = self.fit_failed_rows(dict.fromkeys(self.failing_indices, slice(-1, None)))
        if (final_error := self.compute_ranking_error(final_scores)) < 0.05:
            return final_scores
        scores = self.fit_failed_rows(dict.fromkeys(self.failing_indices, slice(None)))
        for _ in range(WITNESS_ITERATIONS):
            peaks = {index: int(scores[index].argmax()) for index in self.failing_indices}
            scores = self.fit_failed_rows({index: slice(peak, peak + 1) for index, peak in peaks.items()})
        return scores if self.compute_ranking_error(scores) < final_error / 3 else final_scores

    def fit_onsets(self, onset_rows: dict[int, int]) -> list[Tensor]:
        """Return scores that are learned from the first failed row of some episodes, and cross 0.5 at that row."""
        examples = {}
        for index, onset_row in onset_rows.items():
            offsets = torch.arange(len(self.values[index])) - onset_row + 0.5
            weights = torch.where(offsets < 0, 1 / (1 + offsets.abs() / 4), (-offsets / 4).exp())
            examples[index] = self.values[index], (offsets / BOUNDARY_STEPS).sigmoid(), weights
        return self._fit_scores(self._compute_moments(examples))

    def compute_ranking_error(self, scores: list[Tensor]) -> float:
        """Return the fraction of pairs of a failing and a safe episode in which the safe one has the higher peak."""
        if not (self.safe_indices and self.failing_indices):
            return 0.0
        failing, safe = (
            torch.stack([scores[index].max() for index in indices])
            for indices in (self.failing_indices, self.safe_indices)
        )
        return float(1 - torch.searchsorted(safe.sort().values, failing).float().mean() / len(safe))
