"""Measure latency, throughput and memory, and write `bench.json`."""

import platform
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np
import psutil
import torch

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.data.episode import Episode
from latentcbf.data.files import write_json
from latentcbf.models.checkpoint import PRETRAINED_DIRECTORY, FilterCheckpoint
from latentcbf.runtime.filter import RuntimeFilter
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.nominal_actions import NominalActions
from latentcbf.training.replay_buffer import MixedRolloutSampler
from pipelines.commands.bench.baseline import Baseline, EagerStep
from pipelines.commands.bench.device import CANDIDATE_COUNT, prepare_candidate_scoring, prepare_tensor_step
from pipelines.commands.filter_source import load_checkpoint, resolve_filter_source
from pipelines.commands.invocation import Invocation
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.console import format_columns
from pipelines.distributed.devices import select_training_device
from pipelines.errors import wrap_usage_errors
from pipelines.evaluation.timer import Timer
from pipelines.simulation.environment import create_environment
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from policies import load_policy

EAGER_EPISODE_INTERVAL = 4
ROLLOUT_COUNT = 960  # in one batch, as in the critic's training


class BenchmarkedPolicy:
    """Times a filter in closed loop, so that the simulator evicts CPU caches as a robot's other work would."""

    def __init__(self, policy: Any, safety_filter: RuntimeFilter, lookahead: bool) -> None:
        self.policy, self.safety_filter, self.timer = policy, safety_filter, Timer()
        self.filtered_policy = FilteredPolicy(policy, safety_filter, lookahead)

    def reset(self) -> None:
        """Start an episode. The timer keeps its durations."""
        self.filtered_policy.reset()

    def act(self, observation: Any) -> np.ndarray:
        """Return the filtered action (A,). With look-ahead, only steps that replan are measured."""
        if not self.filtered_policy.uses_lookahead:
            return self.timer.measure_call(self.safety_filter, observation, self.policy.act(observation)).action
        if self.filtered_policy.action_queue:
            return self.filtered_policy.act(observation)
        return self.timer.measure_call(self.filtered_policy.act, observation)


def measure_repeatedly(function: Callable[[], Any], min_seconds: float) -> list[float]:
    """Return the durations in seconds of at least 3 calls that total `min_seconds`, after one warm-up call."""
    function()
    timer = Timer()
    while timer.total_seconds < min_seconds or len(timer.durations) < 3:
        timer.measure_call(function)
    return timer.durations


def summarize_latency(seconds: list[float], baseline_seconds: list[float]) -> dict[str, float]:
    """Return the median and the 99th percentile of both in milliseconds, and the speed-up of the median."""
    (p50, p99), (baseline_p50, baseline_p99) = (
        np.percentile(1e3 * np.array(x), [50, 99]).tolist() for x in (seconds, baseline_seconds)
    )
    return {
        "p50_ms": p50,
        "p99_ms": p99,
        "baseline_p50_ms": baseline_p50,
        "baseline_p99_ms": baseline_p99,
        "ratio": baseline_p50 / p50,
    }


@torch.no_grad()
def measure_imagination(
    checkpoint: FilterCheckpoint, episodes: list[Episode], baseline: Baseline, min_seconds: float
) -> dict[str, float]:
    """Return the imagined transitions per second from the states of `episodes`, and the baseline's."""
    safety_model, horizon = checkpoint.safety_model, baseline.horizon
    data = FeatureDataset.concatenate(
        FeatureDataset.encode_episode(safety_model.world_model.encoder, episode, True) for episode in episodes
    )
    sampler = MixedRolloutSampler(safety_model.world_model, NominalActions(data, horizon), 0.5, disturbance=0)

    def imagine_rollouts() -> None:
        safety_model.margin(
            sampler.sample_rollouts(ROLLOUT_COUNT, safety_model.critic.compute_fallback, horizon).latents[:, 1:]
        )

    rate = ROLLOUT_COUNT * horizon / float(np.median(measure_repeatedly(imagine_rollouts, min_seconds)))
    baseline_rate = 2 * horizon / float(np.median(measure_repeatedly(baseline.imagine_rollouts, min_seconds)))
    return {"per_second": rate, "baseline_per_second": baseline_rate, "ratio": rate / baseline_rate}


@torch.no_grad()
def measure_on_device(safety_filter: SafetyFilter, device: torch.device, min_seconds: float) -> dict[str, Any]:
    """Return the median milliseconds on `device` to score `CANDIDATE_COUNT` actions, and of the step on tensors."""
    device_name, results = torch.cuda.get_device_name(device) if device.type == "cuda" else "one core", {}
    for name, prepare_function in ("candidates", prepare_candidate_scoring), ("tensor_step", prepare_tensor_step):
        seconds = measure_repeatedly(prepare_function(safety_filter, device), min_seconds)
        results[name] = {"p50_ms": 1e3 * float(np.median(seconds)), "device": device_name}
    return results


def measure_memory(safety_filter: SafetyFilter, episode: Episode, steps: int) -> dict[str, float]:
    """Return the resident memory in MiB before and after `steps` filter steps, with no reset."""
    frames = {key: np.zeros(shape, np.uint8) for key, shape in safety_filter.spec.shapes.items()}
    recorded = [{key: x[t] for key, x in episode.observations.items()} for t in range(len(episode.actions))]
    has_full_size_frames = safety_filter.spec.stored.cameras == safety_filter.spec.cameras
    inputs, sizes = cycle(zip(recorded if has_full_size_frames else cycle([frames]), episode.actions, strict=False)), []
    for count in (steps // 100, steps):
        for observation, action in islice(inputs, count):
            safety_filter(observation, action)
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    return {"steps": steps, "before_mb": sizes[0], "after_mb": sizes[1]}


def run_benchmarks(invocation: Invocation) -> dict[str, Any]:
    """Return the entry of `bench.json` for the task of `invocation`."""
    config, run_directory, overrides = invocation.config, invocation.run_directory, invocation.effective_overrides
    checkpoint, section, source = load_checkpoint(invocation), config.bench, resolve_filter_source(invocation)
    is_pretrained = source.startswith("pretrained:")
    with wrap_usage_errors():
        policy = load_policy(config.external_inputs.policy or (source if is_pretrained else run_directory / "policy"))
    image_size = next(iter(checkpoint.spec.cameras.values()))[0]
    env = create_environment(config.task, **{key: image_size for key in config.task.arguments if key == "image_size"})
    safety_filter, min_seconds = SafetyFilter(checkpoint, device="cpu"), section.episodes / 10
    baseline = Baseline(
        validate_config(compose_config([*overrides, "size=paper"])), checkpoint.spec, section.candidates
    )
    eager_filter = RuntimeFilter(EagerStep(safety_filter.step, checkpoint.lookahead, device="cpu"))
    results: dict[str, Any] = {}
    for name, run_baseline in ("step", baseline.filter_action), ("replan", baseline.replan_action):
        benchmarked_policy, eager_policy = (
            BenchmarkedPolicy(policy, x, name == "replan") for x in (safety_filter, eager_filter)
        )
        episodes, baseline_seconds = [], list[float]()
        for index in range(section.episodes):  # interleaved, so that a change in machine load affects all
            seed = derive_episode_seed("evaluate", 0, index)
            episodes.append(run_episode(env, checkpoint.spec, benchmarked_policy, seed).episode)
            if index % EAGER_EPISODE_INTERVAL == 0:
                run_episode(env, checkpoint.spec, eager_policy, seed)
            if sum(baseline_seconds) <= min_seconds * index / section.episodes:
                baseline_seconds += measure_repeatedly(run_baseline, min_seconds / section.episodes)
        results[name] = summarize_latency(benchmarked_policy.timer.durations, baseline_seconds)
        eager_ms = 1e3 * float(np.median(eager_policy.timer.durations))
        results[name] |= {"eager_p50_ms": eager_ms, "eager_ratio": eager_ms / results[name]["p50_ms"]}
    results["imagination"] = measure_imagination(checkpoint, episodes, baseline, min_seconds)
    results |= measure_on_device(safety_filter, select_training_device(config.trainer), min_seconds)
    return results | {"memory": measure_memory(safety_filter, episodes[0], section.memory_steps)}


def format_benchmark_table(results: dict[str, Any]) -> str:
    """Format the `results` of one task for the terminal."""
    rows: list[tuple[str, ...]] = [("Baseline: the published sizes", "latentcbf", "baseline", "ratio")]
    imagined = results["imagination"]
    for name, title in ("step", "Step, image to action"), ("replan", "Re-plan, with the policy"):
        latency, baseline_latency = (
            "{:.2f} / {:.2f}".format(*(results[name][f"{prefix}p{p}_ms"] for p in (50, 99)))
            for prefix in ("", "baseline_")
        )
        rows.append((f"{title}: p50 / p99 ms", latency, baseline_latency, f"{results[name]['ratio']:,.0f}×"))
        eager_latency = "{p50_ms:.2f} {eager_p50_ms:.2f} {eager_ratio:.1f}×".format(**results[name]).split()
        rows.append(("  against the same networks in eager torch: p50 ms", *eager_latency))
    rates = (f"{imagined[key]:,.0f}" for key in ("per_second", "baseline_per_second"))
    rows.append(("Imagined transitions per second", next(rates), next(rates), f"{imagined['ratio']:,.0f}×"))
    memory, scoring = results["memory"], results["candidates"]
    rows.append((f"{CANDIDATE_COUNT:,} candidates on {scoring['device']}, ms", f"{scoring['p50_ms']:.1f}", "", ""))
    rows.append((f"Step on tensors on {scoring['device']}, ms", f"{results['tensor_step']['p50_ms']:.1f}", "", ""))
    rows.append(
        (f"Memory over {memory['steps']:,} steps, MB", "{before_mb:.1f} → {after_mb:.1f}".format(**memory), "", "")
    )
    return format_columns(rows)


def benchmark_filter(invocation: Invocation) -> None:
    """Benchmark every pretrained filter, unless the command gives a task or a filter, or `run_dir` has a filter."""
    config, run_directory, overrides = invocation.config, invocation.run_directory, invocation.effective_overrides
    is_task_selected = (
        config.external_inputs.filter
        or (run_directory / "filter").exists()
        or any(override.startswith("task=") for override in overrides)
    )
    tasks = [[]] if is_task_selected else [[f"task={path.name}"] for path in sorted(PRETRAINED_DIRECTORY.iterdir())]
    report: dict[str, Any] = {"machine": platform.machine(), "torch": torch.__version__}
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for task in tasks:
            config = validate_config(compose_config([*overrides, *task]))
            report[config.task.name] = results = run_benchmarks(
                Invocation(invocation.command, config, invocation.overrides, [*overrides, *task])
            )
            print(f"{format_benchmark_table(results)}\n", flush=True)
    finally:
        torch.set_num_threads(thread_count)
    run_directory.mkdir(parents=True, exist_ok=True)
    write_json(run_directory / "bench.json", report)
    print(f"One core. Wrote {run_directory / 'bench.json'}")
