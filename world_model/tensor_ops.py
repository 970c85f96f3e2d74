"""Operations on tensors that may hold NaN. They export to ONNX with the same semantics."""

import torch
from torch import Tensor


def is_row_finite(values: Tensor, limit: float = torch.inf) -> Tensor:
    """Return (B, 1): whether the L1 norm of each row of `values` (B, N) is below `limit`.

    A sum propagates NaN in every runtime. A maximum does not.
    """
    return values.abs().sum(dim=1, keepdim=True) < limit


def replace_nonfinite(values: Tensor, replacement: Tensor | float) -> Tensor:
    """Return `values` with `replacement` in place of NaN and infinite entries."""
    return torch.where(values.abs() < torch.inf, values, replacement)
