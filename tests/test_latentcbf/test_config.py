"""The stored calibration curve, and the selection of a threshold from it."""

import json
from dataclasses import replace

import pytest

from latentcbf import SafetyFilter
from latentcbf.config import OperatingPoint, Thresholds, select_operating_point
from latentcbf.models.checkpoint import FilterCheckpoint

CURVE = (
    OperatingPoint(0.0, 100, 0.30, 0.70, 0.38),
    OperatingPoint(0.1, 100, 0.01, 0.95, 0.05),
    OperatingPoint(0.2, 300, 0.00, 0.90, 0.01234),
    OperatingPoint(0.3, 100, 0.10, 0.20, 0.16),  # the risk need not decrease with the threshold
)


@pytest.mark.parametrize(("risk", "expected"), [(0.9, 0.0), (0.38, 0.0), (0.2, 0.1), (0.05, 0.1), (0.0124, 0.2)])
def test_the_lowest_qualifying_threshold_is_selected(risk, expected):
    assert select_operating_point(CURVE, risk).threshold == expected


def test_an_unsupported_risk_names_the_lowest_supported_risk():
    with pytest.raises(ValueError, match=r"at least 0\.0124, .* got 0\.01:"):
        select_operating_point(CURVE, 0.01)


@pytest.mark.parametrize("risk", [0, 1, -0.1, 5, float("nan")])
def test_a_risk_outside_the_unit_interval_is_rejected(risk):
    with pytest.raises(ValueError, match=r"risk must be in \(0, 1\)"):
        select_operating_point(CURVE, risk)


def test_an_unsorted_curve_is_rejected():
    with pytest.raises(ValueError, match="sorted by threshold"):
        Thresholds(0.1, 0.05, 1, 10, 0.0, curve=CURVE[::-1])


def test_load_reads_the_stored_curve(tmp_path):
    checkpoint = FilterCheckpoint.load("pretrained:dubins")
    thresholds = replace(checkpoint.thresholds, curve=CURVE, curve_source="closed_loop", stop_threshold=0.4)
    replace(checkpoint, thresholds=thresholds).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format"] == 4
    assert FilterCheckpoint.load(tmp_path).thresholds == thresholds
    assert SafetyFilter.load(tmp_path, risk=0.02).checkpoint.thresholds == replace(
        thresholds, value_threshold=0.2, risk=0.02
    )


def test_a_filter_without_a_curve_rejects_a_risk(request):
    with pytest.raises(ValueError, match="train it again with `latentcbf run`"):
        SafetyFilter.load(request.config.rootpath / "tests/fixtures/format-1/filter", risk=0.05)
