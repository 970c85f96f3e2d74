"""Collect the results of the variants, and check each published claim."""

from typing import Any

from omegaconf import OmegaConf

from pipelines.config.schema import PublishedClaim
from pipelines.engine.run import Run
from pipelines.evaluation.metrics import summarize_results
from pipelines.evaluation.results import EpisodeResult, load_episode_results, load_metrics


def load_run_results(run: Run) -> dict[str, list[EpisodeResult]]:
    """Return the evaluation episodes of `run`, by filter."""
    return load_episode_results(
        run.get_directory("evaluation"), run.config.evaluate.filters, run.config.evaluate.episodes
    )


def summarize_by_condition(episode_results: dict[str, list[EpisodeResult]]) -> dict[str, dict[str, Any]]:
    """Return each filter's metrics over the episodes that start in each named condition."""
    summaries: dict[str, dict[str, Any]] = {}
    for condition in sorted({result.condition for result in episode_results["none"]} - {""}):
        subset = {
            name: [result for result in episode_results[name] if result.condition == condition]
            for name in episode_results
        }
        summaries[condition] = {name: summarize_results(subset[name], subset["none"]) for name in subset}
    return summaries


def check_claim(claim: PublishedClaim, results: dict[str, Any]) -> dict[str, Any] | None:
    """Return the two values that `claim` compares and whether it holds, or None if `results` lacks one."""
    run_names = {path.partition(".")[0] for path in (claim.lower, claim.higher)}
    tree = OmegaConf.create({name: results[name] for name in run_names & results.keys()})
    lower, higher = OmegaConf.select(tree, claim.lower), OmegaConf.select(tree, claim.higher)
    if lower is None or higher is None:  # its variant was not run
        return None
    return {"claim": claim.claim, "lower": lower, "higher": higher, "appears": higher - lower > claim.min_difference}


def build_comparison(base: Run, variants: dict[str, Run], grids: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `results.json`. `grids` has the exact values by kind of margin, if the task has any."""
    section = base.config.reproduce
    results = {
        name: load_metrics(run.get_directory("evaluation")) for name, run in {"default": base, **variants}.items()
    }
    episode_results = load_run_results(base)
    # The main run on the variants' episodes alone, for comparing the two.
    matched = {name: episodes[: section.episodes] for name, episodes in episode_results.items()}
    results["matched"] = {"filters": {name: summarize_results(matched[name], matched["none"]) for name in matched}}
    if grids:
        results["grid"] = {kind: grid.compute_smoothness() for kind, grid in grids.items()}
    return {
        "task": base.config.task.name,
        "titles": {"default": section.title} | {name: section.variants[name].title for name in variants},
        "results": results,
        "conditions": summarize_by_condition(episode_results),
        "published": section.published,
        "effects": [check for claim in section.effects if (check := check_claim(claim, results))],
    }
