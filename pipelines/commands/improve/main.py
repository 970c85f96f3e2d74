"""Train a policy under the filter, evaluate it with no filter, and write `improve/<objective>/`."""

from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from latentcbf import SafetyFilter, SafetyWrapper
from latentcbf.data.files import write_json
from latentcbf.improved_policy import ImprovedPolicy
from latentcbf.models.actor import Actor
from latentcbf.training.replay_sample import load_replay_sample
from pipelines.commands.filter_source import load_checkpoint, resolve_filter_source
from pipelines.commands.improve.baselines import train_baseline
from pipelines.commands.improve.history import summarize_history
from pipelines.commands.improve.learner import train_policy
from pipelines.commands.invocation import Invocation
from pipelines.config.schema import EvaluationConfig
from pipelines.errors import UsageError, require_extra, wrap_usage_errors
from pipelines.report import charts
from pipelines.report.page import render_page
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from policies import load_policy

POLICY_FILE = '''"""Written by `latentcbf improve`, for the actor {fingerprint}."""

from pathlib import Path

from latentcbf import ImprovedPolicy
from policies import load_policy

BASE_POLICY = {base_source!r}


def make_policy():
    return ImprovedPolicy.load(Path(__file__).parent, BASE_POLICY and load_policy(BASE_POLICY))
'''


def improve_policy(invocation: Invocation) -> None:
    """Learn from scratch, or with `improve.residual=true` a residual on the run's policy."""
    config, settings = invocation.config, invocation.config.improve
    if not config.task.env:
        raise UsageError("improve requires a simulator: give task= or task.env=")
    if settings.baselines:
        require_extra("baselines", "improve.baselines", "stable_baselines3")
    checkpoint, base_source = load_checkpoint(invocation), resolve_base_policy(invocation)
    with wrap_usage_errors():
        env, base_policy = create_environment(config.task), load_policy(base_source) if base_source else None
    safety_filter, world_model = SafetyFilter(checkpoint, "cpu"), checkpoint.safety_model.world_model
    torch.manual_seed(config.seed)
    actor = Actor(
        world_model.feature_size,
        world_model.encoder.history_size or world_model.feature_size,
        checkpoint.spec.action_size,
        settings.width,
    )
    replay = load_replay_sample(resolve_filter_source(invocation), "train")
    policy = ImprovedPolicy(world_model, actor, base_policy)
    learners = {settings.objective: summarize_history(train_policy(policy, safety_filter.copy(), env, replay, config))}

    output_directory = invocation.run_directory / "improve" / settings.objective
    policy.save(output_directory)
    policy_path = output_directory / "policy.py"
    policy_path.write_text(POLICY_FILE.format(fingerprint=actor.fingerprint, base_source=base_source), "utf-8")
    report: dict[str, Any] = {
        "unfiltered": evaluate_unfiltered(policy, env, config.evaluate),
        "filter_training_steps": int((replay.remaining > 0).sum()) if replay else 0,
        "learners": learners,
    }
    step_count = settings.baseline_steps or learners[settings.objective]["steps"]
    for name in settings.baselines:
        for title, agent_env in (("unguarded", env), ("filtered", SafetyWrapper(env, safety_filter))):
            records = train_baseline(name, agent_env, policy, step_count, config.seed)
            report["learners"][f"{name}, {title}"] = summarize_history(records)
    write_json(output_directory / "report.json", report)
    page = render_page("improve.html", **report, figure=charts.plot_learning_curves(report["learners"]))
    (output_directory / "index.html").write_text(page, "utf-8")
    for name, summary in report["learners"].items():
        print(f"{name}: {summary['failures']} failures in {summary['episodes']} episodes ({summary['steps']} steps)")
    print(
        "With no filter, the policy fails in {fail:.1%} and succeeds in {success:.1%}.".format(**report["unfiltered"])
    )
    print(f"\nPolicy: policy={policy_path}\nReport: {output_directory / 'index.html'}")


def resolve_base_policy(invocation: Invocation) -> str | None:
    """Return the source of the policy to improve, or None to learn from scratch. A path is made absolute."""
    config, run_policy = invocation.config, invocation.run_directory / "policy"
    is_given = any(override.startswith("policy=") for override in invocation.overrides)
    if not (is_given if config.improve.residual is None else config.improve.residual):
        return None
    default_source = str(run_policy) if run_policy.exists() else f"pretrained:{config.task.name}"
    path = Path(source := config.external_inputs.policy or default_source).expanduser()
    return str(path.absolute()) if path.exists() or ".py:" in source else source


def evaluate_unfiltered(policy: ImprovedPolicy, env: gym.Env, config: EvaluationConfig) -> dict[str, float]:
    """Return the outcome rates of `policy` on the evaluation episodes."""
    seeds = (derive_episode_seed("evaluate", config.seed, index) for index in range(config.episodes))
    counts = Counter(run_episode(env, policy.world_model.spec, policy, seed).outcome for seed in seeds)
    return {"episodes": config.episodes} | {
        name: counts[name] / config.episodes for name in ("fail", "stall", "success")
    }
