"""The threshold increase outside the training data."""

import numpy as np
import pytest
import torch


def test_an_ood_state_increases_the_threshold_and_reports_no_drift(bag_env, bag_filter):
    step, (observation, _) = bag_filter.step, bag_env.reset(seed=0)
    thresholds = []
    for offset in (0, 0, 1):
        decision = bag_filter(observation | {"proprio": observation["proprio"] + offset}, -np.eye(7)[6])
        state = step.layout.split_array(torch.from_numpy(bag_filter.batch_filter.state))
        thresholds.append(float(step.increase_threshold(state, step.get_settings().threshold)))
    limits = step.thresholds
    assert (
        thresholds == pytest.approx([limits.value_threshold, limits.value_threshold, limits.drift.median_safe_value])
        and decision.drift == 0
    )
