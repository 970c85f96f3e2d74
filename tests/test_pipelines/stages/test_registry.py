"""The stages that only some settings enable."""

import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.ood import MIN_OOD_BOUND, OodBound


def test_the_time_to_goal_is_trained_only_for_clf_cbf(run_stages, run_directory):
    assert not [*run_directory.rglob("progress")]
    with pytest.raises(ValueError, match="filter=clf_cbf"):
        SafetyFilter.load(run_directory / "filter", mode="clf_cbf")
    assert run_stages("train-critic", "filter=clf_cbf") == ["progress"]
    assert run_stages("calibrate", "filter=clf_cbf") == ["filter"]
    assert (run_directory / "progress").is_dir() and (run_directory / "filter" / "progress").is_dir()
    assert SafetyFilter.load(run_directory / "filter").checkpoint.config.mode == "clf_cbf"
    assert run_stages("calibrate", "~filter") == ["filter"] and (run_directory / "filter" / "progress").is_dir()


def test_ood_avoidance_bounds_the_critic_of_the_filter(run_stages, run_directory, tiny_run):
    settings = "familiarity.enabled=true", "familiarity.risk=0.5"
    stages = [run_stages(command, *settings) for command in ("train-margin", "train-critic", "calibrate")]
    assert stages == [["familiarity"], ["critic"], ["context", "filter"]]
    safety_model = FilterCheckpoint.load(run_directory / "filter").safety_model
    assert safety_model.critic.fingerprint != FilterCheckpoint.load(tiny_run / "filter").safety_model.critic.fingerprint
    bound = OodBound.load(run_directory / "familiarity", safety_model.world_model)
    assert bound(torch.full((1, safety_model.world_model.latent_size), 50.0)) == MIN_OOD_BOUND < 0
