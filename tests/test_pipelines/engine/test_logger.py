"""Logging to Weights & Biases."""

from forked_process import start_cli, wait_for_exit

TINY = ["task=dubins", "size=tiny"]


def test_wandb_receives_scalars_images_and_video_offline(run_directory):
    settings = "logger=wandb", "critic.fit.steps=5", "evaluate.filters=[none]", "task.ground_truth=null"
    assert wait_for_exit(start_cli("run", *TINY, *settings, f"run_dir={run_directory}", WANDB_MODE="offline")) == 0
    (directory,) = run_directory.glob("logs/wandb/offline-run-*")
    assert {".png", ".gif"} <= {path.suffix for path in directory.glob("files/media/**/*")}
    assert b"critic/loss" in next(directory.glob("*.wandb")).read_bytes()
