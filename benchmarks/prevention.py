"""Compare the estimate that calibrates a filter from logs with the closed loop, on a finished simulated run.

    python benchmarks/prevention.py runs/dubins task=dubins policy=pretrained:dubins

The overrides are those of the run. Each setting that calibration ran for at least `--min-episodes` episodes is
estimated in a second world model, and the two failure rates are compared.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

import numpy as np

from latentcbf.control.step import FilterStep
from latentcbf.training.threshold_search import Candidate
from pipelines.commands import get_implied_overrides
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.runner import open_run, run_stage_if_stale
from pipelines.stages.inputs import load_prevention_estimator
from pipelines.stages.registry import create_run

ESTIMATE_EPISODE_COUNT = 60
RISK = 0.05

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run_directory", type=Path)
parser.add_argument("overrides", nargs="*")
parser.add_argument("--min-episodes", type=int, default=4)
arguments = parser.parse_args()

config = validate_config(compose_config([*get_implied_overrides("run", arguments.overrides), *arguments.overrides]))
run = create_run(config, arguments.run_directory)
del run.stages["filtered_features"]  # logs have no episodes under a filter
with open_run(run):
    run_stage_if_stale(run, run.all_stages["evaluation_model"])
estimator, is_training = load_prevention_estimator(run)
episode_indices = (estimator.is_usable & ~is_training).nonzero()[:ESTIMATE_EPISODE_COUNT, 0]

measurements = {}
for line in (arguments.run_directory / "logs" / "filter.jsonl").read_text("utf-8").splitlines():
    row = json.loads(line)
    if row["episode_count"] >= arguments.min_episodes:
        dimensions = tuple(row["uncorrected_dimensions"])
        measurements[Candidate(dimensions, row["hold_steps"], row["decay"], row["threshold"])] = row

checkpoint, pairs = run.load_filter(), []
for _, group in groupby(sorted(measurements), key=lambda candidate: candidate[:-1]):
    family = [*group]
    thresholds = [candidate.threshold for candidate in family]
    step = FilterStep.from_checkpoint(family[0].apply_to(checkpoint))
    curve = estimator.estimate_curve(step, episode_indices, thresholds)
    for candidate, point in zip(family, curve, strict=True):
        pairs.append((point.failure_rate, measurements[candidate]["failure_rate"]))

estimated, measured = np.array(pairs).T
is_accepted = estimated <= RISK
selected = estimator.estimate_prevention(FilterStep.from_checkpoint(checkpoint), episode_indices)
print(f"Settings: {len(pairs)}; correlation of the failure rates: {np.corrcoef(estimated, measured)[0, 1]:.2f}")
for title, mask in (("at most", is_accepted), ("above", ~is_accepted)):
    rate = f"{measured[mask].mean():.1%}" if mask.any() else "-"
    print(f"Estimated {title} {RISK:.0%}: {mask.sum()} settings, which fail in {rate} of closed-loop episodes")
print(f"Selected setting: estimated {selected['failure_rate']:.1%} fail, {selected['success_rate']:.1%} success")
print("Problems:", *selected["problems"] or ["none"])
