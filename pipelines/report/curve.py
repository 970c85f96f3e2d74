"""The chart of the stored calibration curve."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from pipelines.report.charts import OUTCOME_COLORS, render_figure


def get_unfiltered_rates(metrics: dict[str, Any]) -> tuple[float, float] | None:
    """Return the success rate and the failure rate of the unfiltered policy, if `metrics` has them."""
    if "filters" in metrics:
        return metrics["filters"]["none"]["success"], metrics["filters"]["none"]["fail"]
    if prevention := metrics.get("prevention"):
        return prevention["unfiltered_success_rate"] or 0.0, prevention["unfiltered_failure_rate"]
    return None


def plot_calibration_curve(metrics: dict[str, Any]) -> Image.Image:
    """Plot failures against success along `thresholds.curve`, and beside it both rates against the threshold."""
    thresholds = metrics["thresholds"]
    threshold, failure, success, bound = (
        np.array([point[key] for point in thresholds["curve"]], float)
        for key in ("threshold", "failure_rate", "success_rate", "risk")
    )
    figure = Figure(figsize=(11, 4), dpi=150, layout="constrained")
    tradeoff_axis, threshold_axis = figure.subplots(1, 2, sharey=True)
    selected = np.isclose(threshold, thresholds["avoid"])
    selected_style = {"marker": "o", "markersize": 14, "markerfacecolor": "none", "markeredgewidth": 2.5}
    selected_style |= {"color": OUTCOME_COLORS["stall"], "linestyle": "", "zorder": 3}

    tradeoff_axis.vlines(success, failure, bound, color="#8d96a3", linewidth=1)
    handles = tradeoff_axis.plot(success, failure, "o-", color="#1d232b", markersize=4, label="calibration curve")
    label = f"selected: ε = {thresholds['avoid']:.3g}"
    handles += tradeoff_axis.plot(success[selected], failure[selected], label=label, **selected_style)
    if unfiltered_rates := get_unfiltered_rates(metrics):
        handles += tradeoff_axis.plot(*unfiltered_rates, "X", color="#6a4c93", markersize=10, label="unfiltered policy")
    tradeoff_axis.set(xlabel="success rate", ylabel="failure rate", xlim=(-0.04, 1.04), ylim=(-0.06, 1.06))
    tradeoff_axis.xaxis.set_major_formatter(PercentFormatter(1))
    tradeoff_axis.yaxis.set_major_formatter(PercentFormatter(1))

    threshold_axis.vlines(threshold, failure, bound, color="#8d96a3", linewidth=1)
    for rates, outcome, label in ((failure, "fail", "failure rate"), (success, "success", "success rate")):
        handles += threshold_axis.plot(threshold, rates, "o-", color=OUTCOME_COLORS[outcome], markersize=4, label=label)
        threshold_axis.plot(threshold[selected], rates[selected], **selected_style)
    threshold_axis.set(xlabel="threshold ε", ylabel="fraction of episodes")
    for axis in (tradeoff_axis, threshold_axis):
        axis.spines[["top", "right"]].set_visible(False)
        risk_line = axis.axhline(thresholds["risk"], color="#56606e", linestyle=":", linewidth=1, label="risk")
    return render_figure(figure, [*handles, risk_line])
