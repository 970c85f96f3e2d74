"""Decorrelation of the keypoints, by running statistics.

Centroids of one object are nearly equal, and what distinguishes them, such as the object's angle, is a small
difference. Whitening gives that difference the same scale as the position.
"""

import torch
from torch import Tensor, nn

MOMENTUM = 0.05
EIGENVALUE_FLOOR = 0.02
WARMUP_UPDATES = 200  # until then, the running statistics lag too far behind the weights to replace the batch's


class Whitening(nn.Module):
    """Batch renormalisation (Ioffe, 2017), then ZCA whitening by a matrix that `update_matrix` recomputes.

    Plain batch normalisation would shift all positions by the sampling error of the batch mean.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor
    matrix: Tensor
    update_count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("covariance", torch.eye(size))
        self.register_buffer("matrix", torch.eye(size))
        self.register_buffer("update_count", torch.tensor(0.0))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the whitened `inputs` (B, size). In training mode, this also updates the running statistics."""
        if not self.training:
            return ((inputs - self.mean) / (self.variance + 1e-5).sqrt()) @ self.matrix
        variance, mean = torch.var_mean(inputs, dim=0, correction=0)
        deviation = (variance + 1e-5).sqrt()
        with torch.no_grad():
            self.mean.lerp_(mean, MOMENTUM)
            self.variance.lerp_(variance, MOMENTUM)
            weight = (self.update_count.add_(1) / WARMUP_UPDATES).clamp(max=1)
            running_deviation = (self.variance + 1e-5).sqrt()
            gain = 1 + weight * (deviation / running_deviation - 1)
            shift = weight * (mean - self.mean) / running_deviation
        normalized = (inputs - mean) * (gain / deviation) + shift
        self.covariance.lerp_((normalized.T @ normalized).detach() / len(inputs), MOMENTUM)
        return normalized @ self.matrix

    @torch.no_grad()
    def update_matrix(self) -> None:
        """Set the whitening matrix to the regularised inverse square root of the running covariance."""
        eigenvalues, axes = torch.linalg.eigh(self.covariance.nan_to_num())
        self.matrix.copy_(axes * (eigenvalues.clamp(min=0) + EIGENVALUE_FLOOR).rsqrt() @ axes.T)
