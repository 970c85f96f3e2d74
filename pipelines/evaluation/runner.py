"""Run one evaluation episode of a policy under a filter, and record what the metrics need."""

import pkgutil
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.config import Thresholds
from latentcbf.control.modes import MODES
from latentcbf.data.episode import Episode
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.safety_model import SafetyModel
from latentcbf.runtime.decision_log import build_entry, tabulate_decisions
from latentcbf.training.feature_dataset import FeatureDataset
from pipelines.evaluation.results import EpisodeResult
from pipelines.evaluation.timer import Timer
from pipelines.simulation.rollout import ScriptedPolicy, derive_episode_seed, run_episode
from pipelines.simulation.stop_policy import StopPolicy
from policies import load_policy


def get_stop_threshold(thresholds: Thresholds) -> float:
    """Return the margin below which the `stop` baseline holds position. Earlier filters store none, and use ε."""
    return thresholds.value_threshold if thresholds.stop_threshold is None else thresholds.stop_threshold


class TimedPolicy:
    """Forwards method calls to `policy` and measures them, so that its time can be subtracted from the filter's."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.timer = policy, Timer()

    def __getattr__(self, name: str) -> Callable:
        method = getattr(self.policy, name)
        return update_wrapper(partial(self.timer.measure_call, method), method, assigned=(), updated=())


class InstrumentedPolicy:
    """Runs `policy` under the filter `name`. For each step it records `nominal`, `seconds` and `entries`.

    With no `safety_filter`, the policy runs unfiltered.
    """

    def __init__(self, policy: Any, safety_filter: SafetyFilter | None, name: str) -> None:
        self.policy = TimedPolicy(policy)
        self.filtered_policy: FilteredPolicy | StopPolicy | None
        if safety_filter is None:
            self.filtered_policy = None
        elif name == "stop":
            threshold = get_stop_threshold(safety_filter.checkpoint.thresholds)
            self.filtered_policy = StopPolicy(self.policy, safety_filter, threshold)
        else:
            self.filtered_policy = FilteredPolicy(self.policy, safety_filter, lookahead=name == "lookahead")

    def reset(self) -> None:
        """Start an episode, and clear the records."""
        (self.filtered_policy or self.policy).reset()
        self.nominal: list[np.ndarray] = []
        self.seconds: list[float] = []
        self.entries: list[dict[str, Any]] = []  # as in a decision log

    def act(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        """Return the action (A,) to execute, in the robot's units."""
        if self.filtered_policy is None:
            self.nominal.append(self.policy.act(observation))
            self.seconds.append(0)
            return self.nominal[-1]
        timer, policy_start_seconds = Timer(), self.policy.timer.total_seconds
        action = timer.measure_call(self.filtered_policy.act, observation)
        self.seconds.append(timer.total_seconds - (self.policy.timer.total_seconds - policy_start_seconds))
        self.nominal.append(self.filtered_policy.nominal)
        if isinstance(self.filtered_policy, FilteredPolicy):
            self.entries.append(self._build_entry(self.filtered_policy))
        return action

    def _build_entry(self, filtered_policy: FilteredPolicy) -> dict[str, Any]:
        """Return the last step's entry. The decision describes the steered action, so the policy's is scored here."""
        nominal, decision = np.asarray(filtered_policy.nominal, np.float32).ravel(), filtered_policy.decision
        entry, batch_filter = build_entry(nominal, decision), filtered_policy.safety_filter.batch_filter
        if filtered_policy.uses_lookahead and not np.array_equal(nominal, decision.action):
            (unsteered,) = batch_filter.decide_in_state(batch_filter.predict_state(), nominal[None])
            if decision.status == "nominal" or unsteered.proposed_value != decision.proposed_value:
                entry |= {"proposed_value": unsteered.proposed_value, "steered_value": decision.proposed_value}
        return entry


def compute_episode_values(safety_model: SafetyModel, episode: Episode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the margins (T + 1,), the values (T + 1,) and the executed actions' Q (T,) of a recorded `episode`."""
    data = FeatureDataset.encode_episode(safety_model.world_model.encoder, episode, nominal=False)
    z = data.compute_latents(safety_model.world_model.dynamics)
    return (
        safety_model.margin(z).numpy(),
        safety_model.compute_value(z).numpy(),
        safety_model.compute_q(z, data.actions[:, None])[:-1, 0].numpy(),
    )


class EpisodeEvaluator:
    """Maps a filter's name and an episode's index to its result. The initial state depends on `seed` and the index.

    `policy`, `safety_filter` and `initial_filter` are sources to load. `scripted_policy` is the dotted path of a
    function that replaces the policy, and `risk` selects the threshold from the filter's calibration curve. The
    simulator executes each command after `delay` steps, which defaults to the filter's stored delay.
    `encode_video` returns the video that is stored with a result.
    """

    def __init__(
        self,
        env: gym.Env,
        policy: Path | str,
        safety_filter: Path | str,
        seed: int,
        scripted_policy: str | None = None,
        risk: float | None = None,
        initial_filter: str | None = None,
        delay: int | None = None,
        encode_video: Callable[[Episode], bytes] | None = None,
    ) -> None:
        self.env, self.seed, self.scripted_policy, self.encode_video = env, seed, scripted_policy, encode_video
        self.policy = None if scripted_policy else load_policy(policy)
        self.checkpoint = FilterCheckpoint.load(safety_filter)
        self.mode, self.delay = (
            self.checkpoint.config.mode,
            (self.checkpoint.config.delay or 0) if delay is None else delay,
        )
        load_filter = partial(
            SafetyFilter.load, delay=self.delay, device="cpu"
        )  # episodes run in parallel on CPU cores
        self.load_filter = cache(partial(load_filter, safety_filter, risk=risk))
        self.load_initial_filter = cache(partial(load_filter, initial_filter or safety_filter, mode="cbf"))

    def resolve_name(self, name: str) -> str:
        """Return the filter that `name` is equivalent to: without `plan()`, look-ahead is the stored mode."""
        return self.mode if name == "lookahead" and not hasattr(self.policy, "plan") else name

    def create_filter(self, name: str) -> SafetyFilter | None:
        """Return the filter `name` with no drift state, or None for "none". Each is compiled on its first use."""
        if name == "none":
            return None
        if name == "initial":
            return self.load_initial_filter().copy()
        return (self.load_filter(mode=name) if name in MODES and name != self.mode else self.load_filter()).copy()

    def __call__(self, name: str, index: int) -> EpisodeResult:
        seed = derive_episode_seed("evaluate", self.seed, index)
        policy = (
            ScriptedPolicy(pkgutil.resolve_name(self.scripted_policy), self.env, seed, index)
            if self.scripted_policy
            else self.policy
        )
        instrumented_policy = InstrumentedPolicy(policy, self.create_filter(name), name)
        result = run_episode(self.env, self.checkpoint.spec, instrumented_policy, seed, delay=self.delay)
        episode = result.episode
        decisions = tabulate_decisions(instrumented_policy.entries)
        bounds = cast(gym.spaces.Box, self.env.action_space)
        nominal = np.array(instrumented_policy.nominal, np.float32).reshape(episode.actions.shape)
        nominal = nominal.clip(bounds.low, bounds.high)
        safety_model, q = self.checkpoint.safety_model, np.zeros(0)
        if len(decisions):  # the last observation has no decision
            margin, value = (np.append(decisions[key], decisions[key][-1]) for key in ("margin", "value"))
        elif isinstance(stop_policy := instrumented_policy.filtered_policy, StopPolicy):
            z = torch.cat([*stop_policy.latents, stop_policy.latents[-1]])
            margin, value = safety_model.margin(z).numpy(), safety_model.compute_value(z).numpy()
        else:
            margin, value, q = compute_episode_values(safety_model, episode)
        return EpisodeResult(
            outcome=result.outcome,
            condition=result.infos[0].get("condition", ""),
            drift_alarm=bool(decisions["drift"].any()),
            fault="fault" in decisions["status"],
            proprio=episode.observations["proprio"],
            executed=episode.actions,
            nominal=np.concatenate([episode.actions[: self.delay], nominal])[: len(episode.actions)],
            seconds=np.array(instrumented_policy.seconds),
            margin=margin,
            value=value,
            q=q,
            failure=episode.failure,
            trace=np.array([info.get("trace", [t, margin[t]]) for t, info in enumerate(result.infos)]),
            decisions=decisions,
            video=np.frombuffer(self.encode_video(episode) if self.encode_video else b"", np.uint8),
        )
