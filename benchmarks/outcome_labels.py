"""Measure the onset estimator on episodes with step labels, and write their outcomes for a closed-loop comparison.

    python benchmarks/outcome_labels.py RUN_DIRECTORY outcomes.csv

Every error is the mean absolute difference in steps over the failing episodes that were not opened. Opening an
episode reveals its step label, in the order that the labelling page proposes. With `--vary-ends`, each failing episode
is cut, or extended with its last frame, so that its length does not reveal the onset.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch

from latentcbf.data.onset.estimator import MAX_ACCEPTED_UNCERTAINTY, estimate_onsets
from latentcbf.data.onset.features import EpisodeFeatures, compute_frame_features
from latentcbf.data.stored_source import open_stored_source

MAX_ADDED_STEPS = 15


def vary_end(features, onset, rng):
    """Return `features` with a random length, which includes at least two failed steps."""
    length = len(features.steps)
    if onset is None or features.steps[-1] >= length:  # a subsampled episode is kept
        return features
    steps = torch.arange(rng.integers(onset + 2, length + MAX_ADDED_STEPS))
    return EpisodeFeatures(steps, features.values[steps.clamp(max=length - 1)])


def open_episodes(features, onsets, knows_outcomes, opened_count):
    """Return the estimates after `opened_count` episodes were opened, each being the least certain one."""
    opened = set()
    while True:
        known = range(len(onsets)) if knows_outcomes else sorted(opened)
        failing = {index: onsets[index] if index in opened else None for index in known if onsets[index] is not None}
        estimates = estimate_onsets(features, [index for index in known if onsets[index] is None], failing)
        if len(opened) == opened_count:
            return estimates
        candidates = estimates or [index for index in range(len(onsets)) if index not in opened]
        opened.add(max(candidates, key=lambda index: estimates[index].uncertainty if estimates else 1))


def format_errors(estimates, onsets):
    """Return the onset error of `estimates`, and the number of wrong outcomes."""
    pairs = [(estimate.step, onsets[index]) for index, estimate in estimates.items()]
    errors = [step - onset for step, onset in pairs if None not in (step, onset)] or [np.nan]
    wrong_count = sum((step is None) != (onset is None) for step, onset in pairs)
    return (
        f"error {np.abs(errors).mean():.2f}, bias {np.mean(errors):+.2f}, {wrong_count} of {len(pairs)} outcomes wrong"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a run directory or an episode store")
    parser.add_argument("outcomes", type=Path, nargs="?", help="a CSV file to write, for `latentcbf import labels=`")
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--opened", type=int, default=30)
    parser.add_argument("--vary-ends", action="store_true")
    arguments = parser.parse_args()
    if (source := open_stored_source(arguments.source)) is None:
        parser.error(f"source must be a run directory or an episode store, got {arguments.source}")
    loaders = source.loaders[: arguments.episodes]
    onsets = [load(images=False).first_failure for load in loaders]
    if arguments.outcomes:
        with arguments.outcomes.open("w", newline="") as file:
            outcomes = ("success" if onset is None else "failure" for onset in onsets)
            csv.writer(file).writerows([("episode", "outcome"), *enumerate(outcomes)])
    features, rng = compute_frame_features(loaders, [*source.spec.cameras]), np.random.default_rng(0)
    if arguments.vary_ends:
        features = [vary_end(*pair, rng) for pair in zip(features, onsets, strict=True)]
    for count in (0, arguments.opened):
        print(f"Outcomes, {count} opened: {format_errors(open_episodes(features, onsets, True, count), onsets)}")
    estimates = open_episodes(features, onsets, False, arguments.opened)
    confident = {index: x for index, x in estimates.items() if x.uncertainty < MAX_ACCEPTED_UNCERTAINTY}
    print(f"No labels, {arguments.opened} opened: {format_errors(estimates, onsets)}")
    print(f"  confident proposals only: {format_errors(confident, onsets)}")


if __name__ == "__main__":
    main()
