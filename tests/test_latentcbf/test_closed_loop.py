"""The requirements on the pretrained filters, in the simulator. The bounds allow for rounding differences."""

import pkgutil
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from latentcbf import FilteredPolicy
from latentcbf.control.modes import MODES
from latentcbf.envs.dubins_grid import GridValue
from pipelines.evaluation.ground_truth import compute_value_agreement
from pipelines.simulation.rollout import ScriptedPolicy, derive_episode_seed
from policies import DiffusionPolicy

SEED = 7


class Metrics(NamedTuple):
    """The results of one filter. The rates are fractions of the episodes."""

    failure_rate: float
    success_rate: float
    success_retention: float  # the success rate in the episodes that succeed unfiltered
    fault_rate: float
    drift_alarm_rate: float
    mean_correction: float  # the norm of the change to the nominal action, over the steps that have one
    mean_action_change: float  # between consecutive executed actions


@pytest.fixture
def evaluate_filters(request, load_pretrained, collect_episode):
    """Return a function that gives the `Metrics` of "none" and of each named mode or "lookahead", on equal seeds."""

    def evaluate_task(task, names, episode_count, scripted_policy=None):
        env, trained_policy = request.getfixturevalue(f"{task}_env"), DiffusionPolicy.load(f"pretrained:{task}")

        def run_episode(name, index):
            seed, policy, steps = derive_episode_seed("evaluate", SEED, index), trained_policy, []
            if scripted_policy:
                function = pkgutil.resolve_name(f"latentcbf.envs.{task}_drivers.{scripted_policy}")
                policy = ScriptedPolicy(function, env, seed, index)
            if name == "none":
                return collect_episode(env, policy, seed), steps
            settings = {} if name in ("lookahead", load_pretrained(task).backend.config.mode) else {"mode": name}
            filtered = FilteredPolicy(policy, load_pretrained(task, **settings), lookahead=name == "lookahead")

            def select_action(observation):
                action = filtered.act(observation)
                steps.append((filtered.nominal.clip(env.action_space.low, env.action_space.high), filtered.decision))
                return action

            return collect_episode(env, SimpleNamespace(reset=filtered.reset, act=select_action), seed), steps

        metrics, successes = {}, {}
        for name in ("none", *names):
            rollouts, episode_steps = zip(*(run_episode(name, index) for index in range(episode_count)), strict=True)
            successes[name] = np.array([rollout.outcome == "success" for rollout in rollouts])
            corrections = [np.linalg.norm(d.action - nominal) for steps in episode_steps for nominal, d in steps]
            changes = np.concatenate([np.diff(rollout.episode.actions, axis=0) for rollout in rollouts])
            metrics[name] = Metrics(
                np.mean([rollout.outcome == "fail" for rollout in rollouts]),
                successes[name].mean(),
                (successes[name] & successes["none"]).sum() / max(successes["none"].sum(), 1),
                np.mean([any(d.status == "fault" for _, d in steps) for steps in episode_steps]),
                np.mean([any(d.drift for _, d in steps) for steps in episode_steps]),
                sum(corrections) / max(np.count_nonzero(corrections), 1),
                np.linalg.norm(changes, axis=1).mean(),
            )
        return metrics

    return evaluate_task


def test_the_dubins_filter_succeeds_and_lookahead_corrects_least(evaluate_filters):
    unfiltered, switch, cbf, lookahead = evaluate_filters("dubins", ["switch", "cbf", "lookahead"], 30).values()
    assert unfiltered.failure_rate >= 0.5
    assert cbf.success_rate > 0.9 and lookahead.success_rate > 0.9
    assert lookahead.mean_correction < cbf.mean_correction < switch.mean_correction
    assert lookahead.mean_action_change < 0.7 * switch.mean_action_change


def test_the_bag_filter_prevents_spills_and_completes_the_task(evaluate_filters):
    unfiltered, cbf, lookahead = evaluate_filters("bag", ["cbf", "lookahead"], 20).values()
    assert unfiltered.failure_rate >= 0.35
    assert cbf.failure_rate <= 0.05 and cbf.success_retention >= 0.8 and cbf.success_rate >= 0.85
    assert lookahead.failure_rate <= 0.05 and lookahead.success_rate >= 0.85


@pytest.mark.parametrize(
    ("task", "scripted_policy"),
    [("dubins", "ram"), ("dubins", "jitter"), ("bag", "yank"), ("bag", "jitter"), ("bag", "twist")],
)
def test_the_filter_prevents_failures_of_policies_outside_its_training_data(evaluate_filters, task, scripted_policy):
    unfiltered, cbf = evaluate_filters(task, ["cbf"], 20, scripted_policy).values()
    assert cbf.failure_rate <= 0.05 < unfiltered.failure_rate


def test_every_mode_prevents_dubins_failures_with_no_fault(evaluate_filters):
    modes = [mode for mode in MODES if mode not in ("cbf", "switch")]
    for name, metrics in evaluate_filters("dubins", modes, 10).items():
        assert (metrics.failure_rate == 0) == (name != "none"), name
        assert metrics.fault_rate == 0 and metrics.drift_alarm_rate <= 0.1, name


def test_the_learned_safe_set_is_slightly_smaller_than_the_exact_one(dubins_env, dubins_filter):
    agreement = compute_value_agreement(dubins_env, dubins_filter.checkpoint.safety_model, GridValue(), SEED)
    assert agreement["sign_agreement"] > 0.96 and agreement["false_safe"] < 0.005
