"""Multilayer perceptrons, and losses that ignore masked entries."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_mlp(
    input_size: int, width: int, depth: int, output_size: int, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    """Return a perceptron with `depth` hidden layers of `width` units."""
    layer_sizes = pairwise([input_size] + [width] * depth)
    layers = [layer for sizes in layer_sizes for layer in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers, nn.Linear(width, output_size))


class InputGain(nn.Module):
    """Multiplies its input by 2."""

    def forward(self, inputs: Tensor) -> Tensor:
        return 2 * inputs


def build_relu_mlp(input_size: int, width: int, output_size: int, depth: int = 2) -> nn.Sequential:
    """Return a ReLU perceptron with an input gain. It fits non-smooth functions, such as values, in fewer updates."""
    return nn.Sequential(InputGain(), *build_mlp(input_size, width, depth, output_size, nn.ReLU))


def call_frozen(network: nn.Module, *inputs: Tensor) -> Tensor:
    """Return `network(*inputs)`, with a gradient for `inputs` and none for its weights."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    return torch.func.functional_call(network, weights, inputs)


def update_target_network(target: nn.Module, network: nn.Module, rate: float) -> None:
    """Move each frozen weight of `target` by the fraction `rate` towards that of `network`."""
    for target_weight, weight in zip(target.parameters(), network.parameters(), strict=True):
        target_weight.lerp_(weight.detach(), rate)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is false everywhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def compute_masked_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean binary cross-entropy over the entries of `labels` that are not NaN."""
    losses = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none")
    return compute_masked_mean(losses, ~labels.isnan())
