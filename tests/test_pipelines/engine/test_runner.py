"""Stage caching, validation of inputs, and resumption."""

import json
import shutil
from collections import defaultdict

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from latentcbf.training import loop
from pipelines.engine.fingerprints import compute_fingerprint


def read_episode_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.npz")}


def test_run_repeats_only_stale_stages(run_stages):
    assert run_stages("run") == []
    stages = run_stages("run", "critic.reachability.next_action=policy")
    assert stages == ["critic", "context", "filter", "evaluation", "report"]


def test_a_damaged_stage_is_rejected_and_then_repeated(run_stages, run_directory):
    (run_directory / "margin" / "weights.safetensors").write_bytes(b"")
    assert "run `latentcbf train-margin` first" in run_stages("train-critic")
    assert run_stages("run") == ["margin"]  # the weights are identical, so later stages stay current


def test_a_stage_rejects_inconsistent_dependencies(run_stages):
    assert run_stages("train-margin", "margin.gradient_penalty=false") == ["margin"]
    assert "run `latentcbf train-critic` first" in run_stages("calibrate")


def test_an_override_without_effect_is_rejected(run_stages):
    assert "belongs to the earlier command calibrate" in run_stages("evaluate", "filter.decay=0.1")
    assert "give the size=" in run_stages("evaluate", "task.image_size=48")


def test_fewer_episodes_are_a_changed_input(run_stages):
    run_stages("collect-demos", "demos.episodes=3")
    assert run_stages("train-policy") == ["policy"]


def test_more_evaluation_episodes_reuse_the_earlier_ones(run_stages, run_directory):
    before = read_episode_files(
        run_directory / "evaluation" / "trials"
    )  # they contain latencies, so a rerun would differ
    run_stages("evaluate", "evaluate.episodes=3", "evaluate.filters=[none,cbf]")
    after = read_episode_files(run_directory / "evaluation" / "trials")
    assert len(after) == 12 and before.items() <= after.items()
    run_stages("evaluate", "evaluate.seed=1", "evaluate.filters=[none]")
    assert not before.items() & read_episode_files(run_directory / "evaluation" / "trials").items()


def test_episodes_are_never_lost(run_stages, run_directory):
    demos = run_directory / "episodes" / "demos"
    original = read_episode_files(demos)
    run_stages("collect-demos", "demos.episodes=8")
    extended = read_episode_files(demos)
    assert len(extended) == 8 and original.items() <= extended.items()
    run_stages("collect-demos", "seed=5")
    assert [read_episode_files(directory) for directory in demos.parent.glob("demos.*")] == [extended]
    run_stages("collect-demos", "~seed", "demos.episodes=2")
    assert read_episode_files(demos) == extended


def test_a_users_directory_is_not_overwritten(run_stages, run_directory):
    shutil.rmtree(run_directory / "report")
    (run_directory / "report").mkdir()
    (run_directory / "report" / "thesis.tex").write_text("mine")
    assert "was not written by a latentcbf run" in run_stages("report")
    assert (run_directory / "report" / "thesis.tex").read_text() == "mine"
    assert "holds a dubins run" in run_stages("run", "task=bag")


def test_two_processes_cannot_share_a_run(run_stages, run_directory):
    with FileLock(run_directory / ".lock"):
        assert "another latentcbf is using" in run_stages("run")


def test_an_uninformative_margin_stops_the_run(run_stages):
    assert "margin.fit.steps" in run_stages("run", "calibrate.check=true", "margin.fit.steps=1")


def test_training_resumes_from_its_checkpoint(run_stages, monkeypatch):
    """Each network of a stage has its own checkpoint, so those after the interrupted one start from step 0."""
    train_network, steps_by_name, margin_weights = loop.Trainer.train_network, defaultdict(list), []

    def train_and_interrupt_once(trainer, network, compute_losses, batches, config, checkpoint_name):
        def record_steps(steps, *_, **__):
            for step in steps:
                steps_by_name[checkpoint_name].append(step)
                if (checkpoint_name, step) == ("margin", 11):
                    margin_weights.append(torch.nn.utils.parameters_to_vector(network.parameters()).detach())
                    if len(margin_weights) == 1:
                        raise KeyboardInterrupt
                yield step

        monkeypatch.setattr(loop, "tqdm", record_steps)
        train_network(trainer, network, compute_losses, batches, config, checkpoint_name)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(loop.Trainer, "train_network", train_and_interrupt_once)
    assert "the same command resumes" in run_stages("train-margin", "margin.fit.steps=15")
    assert run_stages("train-margin", "margin.fit.steps=15") == ["margin"]
    assert steps_by_name.pop("margin") == [*range(12), *range(11, 15)] and torch.equal(*margin_weights)
    assert all(steps == [*range(len(steps))] for steps in steps_by_name.values())


def test_a_run_of_format_2_is_accepted_and_calibrate_updates_it(run_stages, run_directory):
    shutil.rmtree(run_directory / "competence")
    manifest = json.loads((run_directory / "filter" / "stage.json").read_text())
    del manifest["inputs"]["competence"]
    (run_directory / "filter" / "stage.json").write_text(json.dumps(manifest | {"format": 2}))
    assert run_stages("evaluate", "evaluate.filters=[none]") == ["evaluation"]
    assert run_stages("calibrate") == ["competence", "filter"]


def test_a_run_of_format_1_is_accepted(run_stages, run_directory):
    for path in (run_directory / "features").glob("*.safetensors"):
        save_file({k: v.clone() for k, v in load_file(path).items() if k not in ("labelled", "success")}, path)
    for stage in ("features", "world_model", "margin", "filter"):
        manifest = json.loads((run_directory / stage / "stage.json").read_text())
        manifest["inputs"] = {k: v for k, v in manifest["inputs"].items() if k not in ("progress", "features")}
        manifest |= {"format": 1, "fingerprint": compute_fingerprint(run_directory / stage)}
        (run_directory / stage / "stage.json").write_text(json.dumps(manifest))
    assert run_stages("evaluate", "evaluate.filters=[none]") == ["evaluation"]
    assert run_stages("train-margin") == ["margin"]
