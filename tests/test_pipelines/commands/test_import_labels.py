"""`latentcbf import`: outcomes, corrected labels, notes, and frames after a failure."""

import csv
import json

import h5py
import numpy as np
import pytest

from latentcbf.data.imported_store import ImportedEpisodeStore

FRAME_COUNT = 16
ONSETS = [None, 5, None, 9, None, 12, 7, None]


def create_columns(index, visible_steps):
    """Return the columns of an episode whose frames show a white square at `visible_steps`."""
    rng = np.random.default_rng(index)
    frames = rng.integers(60, 68, (FRAME_COUNT, 16, 16, 3), dtype=np.uint8)
    frames[visible_steps, 4:10, 4:10] = 255
    return {"obs/camera": frames, "actions": rng.uniform(-1, 1, (FRAME_COUNT, 1))}


def create_flags(start, stop=FRAME_COUNT):
    return np.isin(range(FRAME_COUNT), [] if start is None else range(start, stop))


@pytest.fixture
def import_source(run_cli, tmp_path):
    """Return a function that imports episodes with the label `columns`, each a function of the onset."""

    def run_import(*overrides, visible_steps=create_flags, **columns):
        with h5py.File(tmp_path / "logs.hdf5", "w") as file:
            for index, onset in enumerate(ONSETS):
                labels = {key: create_column(onset) for key, create_column in columns.items()}
                file.create_group(f"data/demo_{index}").update(create_columns(index, visible_steps(onset)) | labels)
        source = f"source={tmp_path / 'logs.hdf5'}"
        return run_cli("import", source, f"run_dir={tmp_path / 'run'}", "robot.absolute=false", *overrides)

    return run_import


@pytest.fixture
def write_csv(tmp_path):
    """Return a function that writes a CSV file, and returns the override that names it."""

    def write_text(text):
        (tmp_path / "new.csv").write_text(text)
        return f"labels={tmp_path / 'new.csv'}"

    return write_text


def open_store(tmp_path):
    return ImportedEpisodeStore.find_in(tmp_path / "run")


def read_summary(tmp_path):
    return json.loads((tmp_path / "run" / "episodes" / "summary.json").read_text())


@pytest.mark.parametrize("source", ["csv", "success", "failure"])
def test_outcomes_get_a_model_labelled_onset(import_source, write_csv, tmp_path, source):
    if source == "csv":
        rows = "".join(f"demo_{index},{onset is None}\n" for index, onset in enumerate(ONSETS))
        output = import_source(write_csv(f"episode,success\n{rows}"))
    elif source == "success":
        output = import_source(success=lambda onset: create_flags(FRAME_COUNT - 1 if onset is None else None))
    else:
        output = import_source(failure=lambda onset: np.full(FRAME_COUNT, onset is not None))
    summary = read_summary(tmp_path)
    assert summary["first_failure"] == ONSETS and all(summary["labelled"])
    assert summary["model_labelled"] == [onset is not None for onset in ONSETS]
    assert "4 episodes are model-labelled" in output
    assert open_store(tmp_path).load(1).failure.tolist() == create_flags(5).tolist()


def test_success_flag_that_is_never_true_is_ignored(import_source, tmp_path):
    assert "success is never true" in import_source(success=lambda onset: create_flags(None))
    assert not any(read_summary(tmp_path)["labelled"])


def test_step_label_is_kept_and_shifts_the_estimates(import_source, write_csv, run_cli, tmp_path):
    rows = "".join(f"{index},{'failure' if onset else 'success'}\n" for index, onset in enumerate(ONSETS))
    import_source(write_csv(f"episode,outcome\n{rows}"))
    run_cli("import", write_csv("episode,failure_step\n1,3\n"), f"run_dir={tmp_path / 'run'}")
    import_source(write_csv(f"episode,outcome\n{rows}"))
    summary = read_summary(tmp_path)
    assert summary["first_failure"] == [onset and onset - 2 for onset in ONSETS]
    assert np.flatnonzero(summary["model_labelled"]).tolist() == [3, 5, 6]


def test_corrected_labels_replace_old_ones_and_notes_survive(import_source, write_csv, run_cli, tmp_path):
    import_source(failure=create_flags)
    labels = write_csv('episode,failure_step,Note\n1,4,"slipped, fell"\n3,8,=1+1\n')
    run_cli("import", labels, f"run_dir={tmp_path / 'run'}")
    output = import_source(failure=lambda onset: create_flags({5: 6, 12: None}.get(onset, onset)))
    assert "Replaced the labels of 2 episodes" in output
    assert read_summary(tmp_path)["first_failure"] == [None, 6, None, 8, None, None, 7, None]
    import_source()  # a source without labels removes none
    assert all(read_summary(tmp_path)["labelled"]) and len(open_store(tmp_path)) == len(ONSETS)
    rows = csv.DictReader(open_store(tmp_path).labels_path.read_text().splitlines())
    assert [row["Note"] for row in rows] == ["slipped, fell", "'=1+1"]

    import_source(write_csv("episode,failure_step\n0,2\n3,\n"))
    summary = read_summary(tmp_path)
    assert (summary["first_failure"], np.flatnonzero(summary["labelled"]).tolist()) == ([2, *[None] * 7], [0, 3])


@pytest.mark.parametrize(
    ("labelled_steps", "visible_steps", "is_over", "reason"),
    [(3, 3, True, "do not resemble"), (3, FRAME_COUNT, False, "still resemble"), (1, 1, False, "only the frame")],
)
def test_frames_after_a_failure_are_safe_only_if_it_is_visibly_over(
    import_source, run_cli, tmp_path, labelled_steps, visible_steps, is_over, reason
):
    output = import_source(
        visible_steps=lambda onset: create_flags(onset, (onset or 0) + visible_steps),
        failure=lambda onset: create_flags(onset, (onset or 0) + labelled_steps),
    )
    assert reason in output and f"train as {'safe' if is_over else 'failed'}" in output
    assert open_store(tmp_path).load(1).failure[-1] != is_over
    run_cli("import", f"run_dir={tmp_path / 'run'}", f"label.recovery={not is_over}")
    assert "was given" in run_cli("import", f"run_dir={tmp_path / 'run'}", "robot.rate=10")
    assert open_store(tmp_path).load(1).failure[-1] == is_over
