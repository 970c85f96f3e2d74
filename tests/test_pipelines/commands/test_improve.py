"""`latentcbf improve`."""

import json

import numpy as np
import pytest
import torch

from pipelines.commands.improve.history import EpisodeRecord, summarize_history
from policies import load_policy


def test_a_learner_has_no_failure_under_the_filter_and_its_policy_loads(run_cli, dubins_env, tmp_path):
    settings = [
        "task=dubins",
        "size=tiny",
        f"run_dir={tmp_path}",
        "improve.objective=lyapunov",
        "improve.baselines=[sac]",
    ]
    output = run_cli(
        "improve", *settings, "improve.baseline_steps=105", "task.image_size=64", "policy=pretrained:dubins"
    )
    directory = tmp_path / "improve" / "lyapunov"
    learners = json.loads((directory / "report.json").read_text())["learners"]
    assert [*learners] == ["lyapunov", "sac, unguarded", "sac, filtered"] and str(directory / "policy.py") in output
    assert (learners["lyapunov"]["episodes"], learners["lyapunov"]["failures"]) == (4, 0)
    assert max(learners["lyapunov"]["curves"]["interventions"]) > 0

    observation, actions = dubins_env.reset(seed=0)[0], []
    for source in (directory / "policy.py", "pretrained:dubins"):
        policy = load_policy(source)
        policy.reset()
        torch.manual_seed(0)
        actions.append(policy.act(observation))
    assert 0 < np.abs(actions[0] - actions[1]).item() < 0.5  # ten updates give a small residual


def test_the_steps_to_90_percent_need_a_full_window():
    summary = summarize_history([EpisodeRecord(10, index < 5, index >= 5, 0.5) for index in range(40)])
    assert (summary["failures"], summary["steps"], summary["steps_to_90_percent"]) == (5, 400, 320)
    assert summary["curves"]["success"][9] == pytest.approx(0.5)
    assert summarize_history([EpisodeRecord(10, False, True, 0)] * 29)["steps_to_90_percent"] is None
