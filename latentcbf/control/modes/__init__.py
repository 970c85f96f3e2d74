"""The filter modes. To add one, write a module with `correct_action(problem) -> Selection`, and list it in `MODES`.

A mode does not handle faults, and its result is used only where the nominal action is inadmissible.
"""

from collections.abc import Callable

from latentcbf.control.modes import cbf, clf_cbf, gradient, line_search, qp, resample, sampled, switch
from latentcbf.control.solver import ProjectionProblem, Selection

MODES: dict[str, Callable[[ProjectionProblem], Selection]] = {
    "cbf": cbf.correct_action,
    "clf_cbf": clf_cbf.correct_action,
    "gradient": gradient.correct_action,
    "line_search": line_search.correct_action,
    "qp": qp.correct_action,
    "resample": resample.correct_action,
    "sampled": sampled.correct_action,
    "switch": switch.correct_action,
}


def check_mode(mode: str) -> None:
    """Raise `ValueError` unless `mode` is a key of `MODES`."""
    if mode not in MODES:
        raise ValueError(f"filter.mode must be one of [{', '.join(MODES)}], got {mode!r}")
