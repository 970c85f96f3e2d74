"""Collection in local worker processes, and on a local Ray instance."""

import signal

import numpy as np
import psutil
import pytest
from forked_process import start_cli, wait_for_exit, wait_until

from latentcbf.data.episode import Episode
from pipelines.cli import main

EPISODE_COUNT = 100
COLLECT = ["collect-demos", "task=dubins", "size=tiny", "trainer.accelerator=cpu", f"demos.episodes={EPISODE_COUNT}"]


@pytest.fixture(scope="module")
def serial_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serial")
    assert main([*COLLECT, "workers=1", f"run_dir={directory}"]) == 0
    return directory


def list_episodes(run_directory):
    return sorted(run_directory.glob("episodes/demos/*.npz"))


def assert_equal_episodes(actual_directory, expected_directory):
    paths = list_episodes(actual_directory)
    assert [path.name for path in paths] == [f"{index:06d}.npz" for index in range(EPISODE_COUNT)]
    for pair in zip(paths, list_episodes(expected_directory), strict=True):
        assert np.array_equal(*(Episode.load(path).observations["image"] for path in pair))


def test_a_killed_collection_resumes_and_is_independent_of_the_worker_count(serial_run, tmp_path):
    process = start_cli(*COLLECT, "workers=2", f"run_dir={tmp_path}")
    wait_until(lambda: len(list_episodes(tmp_path)) >= 10, process)
    process.kill()
    process.join()
    assert 10 <= len(list_episodes(tmp_path)) < EPISODE_COUNT
    assert main([*COLLECT, "workers=1", f"run_dir={tmp_path}"]) == 0
    assert_equal_episodes(tmp_path, serial_run)


def test_ray_uses_only_loopback_and_retries_the_jobs_of_a_killed_worker(serial_run, tmp_path):
    process = start_cli(*COLLECT, "parallel=ray", "workers=1", f"run_dir={tmp_path}")
    wait_until(lambda: len(list_episodes(tmp_path)) >= 1, process)
    children = psutil.Process(process.pid).children(recursive=True)
    addresses = {socket.laddr.ip for child in children for socket in child.net_connections()}
    assert not any("dashboard.py" in "".join(child.cmdline()[:3]) for child in children)

    def list_busy_workers():  # a worker's process title names its task only while the task runs
        return [child for child in children if "_run_jobs" in "".join(child.cmdline()[:1])]

    while not (workers := list_busy_workers()):
        assert process.is_alive()
        process.join(0.002)
    workers[0].send_signal(signal.SIGKILL)
    assert len(list_episodes(tmp_path)) < EPISODE_COUNT
    assert wait_for_exit(process) == 0 and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert_equal_episodes(tmp_path, serial_run)
