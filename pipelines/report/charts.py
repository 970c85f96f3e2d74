"""The report's charts. Each returns an image."""

from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from pipelines.evaluation.results import EpisodeResult

OUTCOME_COLORS = {"fail": "#d1495b", "stall": "#edae49", "success": "#00798c"}
OVERRIDE_COLOR = "#3b1f6e"
MAX_TRAJECTORY_COUNT = 60


def create_panels(panel_count: int, height: float = 3.1, shares_y: bool = True) -> tuple[Figure, Any]:
    """Return a figure of `height` inches, and its row of `panel_count` axes with shared limits."""
    figure = Figure(figsize=(11, height), dpi=150, layout="constrained")
    axes = figure.subplots(1, panel_count, sharex=True, sharey=shares_y, squeeze=False)[0]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render_figure(figure: Figure, legend: list[Line2D]) -> Image.Image:
    """Add `legend` below `figure`, and return the figure as an RGB image."""
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def build_legend(colors: dict[str, str]) -> list[Line2D]:
    """Return a legend entry for each label in `colors`."""
    return [Line2D([], [], color=color, linewidth=3, label=label) for label, color in colors.items()]


def shade_failure_set(axis: Any, ground_truth: Any, states: np.ndarray) -> None:
    """Shade the region of the grid `states` (H, W, S) in which the exact margin is negative."""
    axis.contourf(states[..., 0], states[..., 1], ground_truth.margin(states), [-99, 0], colors="black", alpha=0.15)
    axis.set_aspect("equal")


def plot_trajectories(
    results: dict[str, list[EpisodeResult]], labels: tuple[str, str], ground_truth: Any
) -> Image.Image:
    """Plot the traces of the first `results` of each filter, with a dot at each override. `labels` names the axes."""
    figure, axes = create_panels(len(results), 3.4)
    for axis, (name, episodes) in zip(axes, results.items(), strict=True):
        if ground_truth:
            shade_failure_set(axis, ground_truth, next(iter(ground_truth.slices().values())))
        for result in episodes[:MAX_TRAJECTORY_COUNT]:
            axis.plot(*result.trace.T, color=OUTCOME_COLORS[result.outcome], linewidth=0.8, alpha=0.7)
        overrides = [result.trace[:-1][result.is_overridden] for result in episodes[:MAX_TRAJECTORY_COUNT]]
        axis.plot(*np.concatenate(overrides).T, ".", color=OVERRIDE_COLOR, markersize=1.5, alpha=0.6)
        axis.set(title=name, xlabel=labels[0])
    axes[0].set_ylabel(labels[1])
    legend_dot = Line2D([], [], color=OVERRIDE_COLOR, marker=".", linestyle="", label="overridden step")
    return render_figure(figure, [*build_legend(OUTCOME_COLORS), legend_dot])


def plot_safe_sets(ground_truth: Any, learned_values: dict[str, np.ndarray]) -> Image.Image:
    """Plot the unsafe set of `learned_values` (H, W) and the exact boundary, for each slice of `ground_truth`."""
    figure, axes = create_panels(len(learned_values), 4)
    for axis, (title, states) in zip(axes, ground_truth.slices().items(), strict=True):
        x, y = states[..., 0], states[..., 1]
        axis.contourf(x, y, learned_values[title], [-99, 0], colors="#f0b7be")
        shade_failure_set(axis, ground_truth, states)
        axis.contour(x, y, ground_truth(states), [0], colors="black", linewidths=1)
        axis.set_title(title)
    return render_figure(figure, build_legend({"learned unsafe set": "#f0b7be", "exact boundary": "black"}))


def plot_proprio_trajectories(results: dict[str, list[EpisodeResult]], columns: dict[str, int]) -> Image.Image:
    """Plot two columns of proprioception against each other. `columns` maps the x and y labels to their indices."""
    (figure, axes), (x_label, y_label) = create_panels(len(results)), columns
    for axis, (title, episodes) in zip(axes, results.items(), strict=True):
        for result in episodes[:MAX_TRAJECTORY_COUNT]:
            axis.plot(*result.proprio[:, [*columns.values()]].T, color=OUTCOME_COLORS[result.outcome], linewidth=0.8)
        axis.set(title=title, xlabel=x_label)
    axes[0].set_ylabel(y_label)
    return render_figure(figure, build_legend(OUTCOME_COLORS))


def plot_exact_values(grids: dict[str, Any]) -> Image.Image:
    """Plot the first slice of each exact value in `grids`, whose keys name the kind of margin."""
    figure, axes = create_panels(len(grids), 4.6)
    for axis, (kind, ground_truth) in zip(axes, grids.items(), strict=True):
        heading, states = next(iter(ground_truth.slices().items()))
        x, y, value = states[..., 0], states[..., 1], ground_truth(states)
        mesh = axis.pcolormesh(x, y, value, cmap="RdBu", vmin=-1, vmax=1)
        axis.contour(x, y, value, [0], colors="black", linewidths=1)
        axis.set(title=f"{kind} margin, {heading}", aspect="equal")
    figure.colorbar(mesh, ax=axes, label="value")
    return render_figure(figure, build_legend({"zero": "black"}))


def plot_learning_curves(learners: dict[str, dict[str, Any]]) -> Image.Image:
    """Plot the `curves` of each of `learners` against its real steps."""
    titles = {"failures": "Failures so far", "success": "Success rate", "interventions": "Fraction of steps overridden"}
    figure, axes = create_panels(len(titles), shares_y=False)
    colors = {name: f"C{index}" for index, name in enumerate(learners)}
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for name, summary in learners.items():
            axis.plot(summary["curves"]["steps"], summary["curves"][key], color=colors[name])
        axis.set(title=title, xlabel="real steps")
    return render_figure(figure, build_legend(colors))
