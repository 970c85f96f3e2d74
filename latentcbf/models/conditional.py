"""Mark a computation that an ONNX graph may skip. In torch it always runs, so that no tensor is read on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

# An identity on `values`, which a tracer sees as one operator.
torch.library.define("latentcbf::skip_unless", "(Tensor is_needed, Tensor[] values, Tensor[] defaults) -> Tensor[]")
torch.library.impl("latentcbf::skip_unless", "CompositeImplicitAutograd", lambda is_needed, values, defaults: values)


def select_where(condition: Tensor, *pairs: tuple[Tensor | int, Tensor]) -> Sequence[Tensor]:
    """Return `torch.where(condition, value, default)` for each of `pairs`. Each result has the type of its default.

    If no entry of `condition` is true, an ONNX graph skips the operations that only the values depend on.
    """
    values = [torch.where(condition, value, default) for value, default in pairs]
    defaults = [default for _, default in pairs]
    return torch.ops.latentcbf.skip_unless(condition, values, defaults)
