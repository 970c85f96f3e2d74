"""`latentcbf sweep`."""

from latentcbf.data.store import EpisodeStore

TINY = ["task=dubins", "size=tiny", "trainer.accelerator=cpu"]


def test_a_sweep_is_a_run_for_each_seed(run_cli, tiny_run, tmp_path):
    settings = "report.videos=0", "evaluate.filters=[none]", "task.ground_truth=null", "play.episodes=15"
    settings += "task.arguments.max_episode_steps=30", "filter.jolt=0"
    output = run_cli("sweep", *TINY, "sweep.seeds=[0,1]", "workers=1", *settings, f"run_dir={tmp_path}")
    first, second, expected = (
        EpisodeStore(directory / "episodes" / "play").load(0).actions[0]
        for directory in (tmp_path / "seed-0", tmp_path / "seed-1", tiny_run)
    )
    assert output.count("\nnone ") == 2 and first == expected != second
