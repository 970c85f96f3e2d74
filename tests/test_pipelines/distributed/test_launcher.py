"""Training on two gloo ranks."""

import json

from forked_process import start_cli, wait_for_exit, wait_until

from world_model.model import WorldModel

TINY = ["task=dubins", "size=tiny", "trainer.accelerator=cpu"]


def read_logged_steps(run_directory, stage):
    return [row["step"] for row in map(json.loads, (run_directory / "logs" / f"{stage}.jsonl").open()) if "step" in row]


def test_two_ranks_train_on_their_own_shards_with_one_writer(run_cli, run_directory):
    before = WorldModel.load(run_directory / "world_model").fingerprint
    run_cli("train-world-model", *TINY, "trainer.devices=2", "vision.fit.steps=21", f"run_dir={run_directory}")
    assert WorldModel.load(run_directory / "world_model").fingerprint != before
    for stage in ("vision", "world_model"):
        assert read_logged_steps(run_directory, stage) == [0, 0]  # one entry for each run
    assert not [*(run_directory / ".work").iterdir()]


def test_a_requeued_slurm_job_resumes_on_two_nodes(run_directory):
    def start_tasks(restart):
        slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restart)}
        slurm |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        arguments = "train-policy", *TINY, "trainer.num_nodes=2", "policy.fit.steps=101", f"run_dir={run_directory}"
        return [start_cli(*arguments, **slurm, SLURM_PROCID=rank) for rank in "01"]

    tasks = start_tasks(0)
    wait_until(lambda: read_logged_steps(run_directory, "policy")[-1] >= 50, tasks[0])
    for task in tasks:
        task.kill()
        task.join()
    assert [wait_for_exit(task) for task in start_tasks(1)] == [0, 0]
    steps = read_logged_steps(run_directory, "policy")[1:]
    assert steps.count(0) == 1 and steps[-1] == 100
