"""The projection problem that every filter mode solves, and the operations that the modes share.

    argmin Σᵢ wᵢ (aᵢ − a_nomᵢ)²  subject to  g(a) ≥ 0

Actions are normalised. The operations are batched, deterministic and free of data-dependent branches, so that they
export to ONNX.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Positions between an estimated zero of g and the admissible action, as fractions of their distance.
REFINEMENT_FRACTIONS = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
LINE_POINT_COUNT = 9
FINITE_DIFFERENCE_STEP = 0.1  # large enough to average over the kinks of a ReLU network


class Selection(NamedTuple):
    """An action for each robot. It is admissible if its slack is at least 0."""

    action: Tensor  # (B, A)
    slack: Tensor  # (B,) g(action)


@dataclass(frozen=True)
class ProjectionProblem:
    """The inputs of a filter mode, for B robots."""

    compute_slack: Callable[[Tensor], Tensor]  # g: actions (B, N, A) → (B, N)
    nominal: Tensor  # (B, A), like the next four fields
    hold_action: Tensor  # no motion, with the nominal binary dimensions
    fallback: Tensor
    low: Tensor  # equal to `high` in a locked dimension
    high: Tensor
    weight_values: Sequence[float]  # (A,) on the host, because they determine the number of candidates
    binary: Tensor  # (A,) bool
    policy_samples: Tensor  # (B, N, A) other actions of the policy; NaN if it gave none
    compute_clf_increase: Callable[[Tensor], Tensor]  # actions (B, N, A) → (B, N), the increase of the time to goal

    @property
    def weights(self) -> Tensor:
        """w (A,)."""
        return self.nominal.new_tensor(self.weight_values)

    def clip(self, actions: Tensor) -> Tensor:
        """Clip `actions` (B, N, A) to the bounds."""
        return actions.maximum(self.low[:, None]).minimum(self.high[:, None])

    def clip_continuous_actions(self, actions: Tensor) -> Tensor:
        """Clip `actions` (B, N, A) to the bounds, and give their binary dimensions the nominal values."""
        return self.clip(torch.where(self.binary, self.nominal[:, None], actions))

    def compute_cost(self, actions: Tensor) -> Tensor:
        """Return the weighted squared distance (B, N) of `actions` (B, N, A) from the nominal action."""
        return (self.weights * (actions - self.nominal[:, None]).square()).sum(dim=-1)

    def compute_gradient(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return g (B, 1) at `action` (B, A), and its central-difference gradient, which is 0 in fixed dimensions."""
        steps = FINITE_DIFFERENCE_STEP * torch.eye(len(self.weights)).to(action)
        slacks = self.compute_slack(action[:, None] + torch.cat([0 * steps[:1], steps, -steps]))
        slack, upper_slacks, lower_slacks = slacks.split([1, len(steps), len(steps)], dim=1)
        gradient = (upper_slacks - lower_slacks) / (2 * FINITE_DIFFERENCE_STEP)
        return slack, torch.where(self.binary | (self.low == self.high), 0, gradient)

    def find_best_index(self, candidates: Tensor, slacks: Tensor, penalty: Tensor | float = 0) -> Tensor:
        """Return the index (B, 1) of the nearest admissible of `candidates` (B, N, A), or of the safest if none is."""
        score = torch.where(slacks >= 0, 1 / (1e-6 + (self.compute_cost(candidates) + penalty)), slacks)
        return torch.where(slacks.abs() < torch.inf, score, -torch.inf).argmax(dim=1, keepdim=True)

    def select_best(self, candidates: Tensor) -> Selection:
        """Evaluate `candidates` (B, N, A), and return the one at `find_best_index`."""
        slacks = self.compute_slack(candidates)
        return gather_selection(candidates, slacks, self.find_best_index(candidates, slacks))

    def select_and_refine(self, candidates: Tensor) -> Selection:
        """Select among `candidates` (B, N, A) and the fallback, then search the line from the nominal action to it."""
        best = self.select_best(torch.cat([candidates, self.fallback[:, None]], dim=1)).action[:, None]
        fractions = torch.linspace(1, 0, LINE_POINT_COUNT)[:, None].to(best) * ~self.binary
        return self.search_path(best + fractions * (self.nominal[:, None] - best))

    def search_path(self, path: Tensor) -> Selection:
        """Select on a `path` (B, N, A) that starts at the nominal action, and refine towards the preceding point."""
        slacks = self.compute_slack(path)
        index = self.find_best_index(path, slacks)
        return self.refine_selection(*(gather_selection(path, slacks, i) for i in (index, (index - 1).clamp(min=0))))

    def refine_selection(self, admissible: Selection, inadmissible: Selection) -> Selection:
        """Move `admissible` towards `inadmissible` as far as the constraint allows. Binary dimensions do not move.

        A secant locates the zero of g, so the result is continuous in the inputs.
        """
        zero_fraction = (inadmissible.slack / (inadmissible.slack - admissible.slack).clamp(max=-1e-9)).clamp(0, 1)
        fractions = (1 - zero_fraction[:, None, None]) * (1 - zero_fraction.new_tensor(REFINEMENT_FRACTIONS))[:, None]
        direction = torch.where(self.binary, 0, inadmissible.action - admissible.action)
        return self.select_best(admissible.action[:, None] + fractions * direction[:, None])


def gather_selection(candidates: Tensor, slacks: Tensor, index: Tensor) -> Selection:
    """Return the entry of `candidates` (B, N, A) and of `slacks` (B, N) at `index` (B, 1)."""
    action = candidates.gather(1, index[..., None].expand(-1, 1, candidates.shape[2]))
    return Selection(action.squeeze(1), slacks.gather(1, index).squeeze(1))
