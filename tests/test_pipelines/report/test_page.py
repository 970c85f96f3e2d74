from dataclasses import replace

import pytest

from latentcbf.config import OperatingPoint, Thresholds
from pipelines.report.page import render_page
from world_model.schema import serialize_config

THRESHOLDS = Thresholds(value_threshold=0.25, risk=0.05, lead_time_steps=3, failing_episode_count=40)
CURVE = OperatingPoint(0.1, 20, 0.5, 0.5, 0.7), OperatingPoint(0.25, 150, 0, 1, 0.02)


def render_calibration(**changes):
    metrics = {"thresholds": serialize_config(replace(THRESHOLDS, **changes))}
    return render_page("calibration.html", metrics=metrics, decay=0.8)


@pytest.mark.parametrize(("source", "expected"), [("closed_loop", "in closed loop"), ("imagination", "no guarantee")])
def test_the_calibration_section_states_the_setting_and_its_bound(source, expected):
    page = render_calibration(curve=CURVE, curve_source=source, hold_steps=3, uncorrected_dimensions=(0, 2))
    for text in ("ε = 0.250", "α = 0.800", "3 steps", "dimensions 0, 2", "bound of 2.0%", "150 episodes", expected):
        assert text in page
    assert "coverage guarantee" not in page


def test_a_filter_without_a_curve_states_its_warning_coverage():
    assert "95.0% of such episodes fall below it at least 3 steps before" in render_calibration()
