"""`latentcbf reproduce`."""

import json

from pipelines.cli import main
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config


def test_the_arm_runs_end_to_end_and_variants_share_their_stages(tmp_path):
    # An untrained policy runs until the step limit. The omitted variants differ from these only in their values.
    settings = ["size=tiny", "task.arguments.max_episode_steps=40", "report.videos=0", "evaluate.episodes=1"]
    settings += ["evaluate.filters=[none,switch,cbf]", "reproduce.only=[nogp,nomix,committed,diagonal,diagonal_nomix]"]
    settings += ["filtered.episodes=1", "demos.episodes=2", "filter.jolt=0"]
    variants = validate_config(compose_config([])).reproduce.variants
    for name in ("diagonal", "diagonal_nomix"):
        overrides = [x for x in variants[name].overrides if not x.startswith("evaluate.episodes=")]
        settings.append(f"reproduce.variants.{name}.overrides={overrides}")
    assert main(["reproduce", *settings, f"run_dir={tmp_path}"]) == 0
    results = json.loads((tmp_path / "reproduce" / "results.json").read_text())
    assert results["results"].keys() == {*results["titles"], "matched"} and len(results["effects"]) == 4

    def list_own_stages(variant):
        return {path.parent.name for path in (tmp_path / "variants" / variant).glob("*/stage.json")}

    assert list_own_stages("nomix") == {"critic", "context", "filter", "evaluation"}
    assert list_own_stages("diagonal_nomix") == list_own_stages("diagonal") == {"evaluation"}
    assert not list_own_stages("committed") & {*variants["committed"].keep}
