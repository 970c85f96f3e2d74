"""The CSV format of failure labels."""

import csv
import random

import pytest

from latentcbf.data.labels import LabelStatus, read_label_file, write_labels
from latentcbf.errors import DataError

EPISODE_NAMES = [f"demo_{index}" for index in range(30)]


def read_demo_labels(path, names=EPISODE_NAMES):
    return read_label_file(path, names, lambda episode: 2000).labels


@pytest.mark.parametrize("seed", range(60))
def test_labels_are_independent_of_csv_dialect_and_encoding(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "labels.csv"
    labels = {episode: rng.choice([None, rng.randrange(2000)]) for episode in rng.sample(range(30), 8)}
    number_format, column_order = rng.choice(["{}", " {} ", "{}.0", "{},00", "{:.18e}"]), rng.sample(range(3), 3)
    header = rng.choice([["episode", "failure_step", "note"], ["Episode ", "Failure Step", "Note"]])
    rows = [
        [
            rng.choice([number_format.format(episode), EPISODE_NAMES[episode].upper()]),
            "" if step is None else number_format.format(step),
            'a;b,"c"\né',
        ]
        for episode, step in labels.items()
    ]
    rows = [[row[column] for column in column_order] for row in [header, *rows]]
    rows.insert(rng.randrange(len(rows)), rng.choice([[], ["", "", ""]]))
    with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"])) as file:
        writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        writer.writerows([["Spills, week 3"]] * rng.randrange(2) + rows)
    assert read_demo_labels(path) == labels
    label_file = read_label_file(path, EPISODE_NAMES, lambda episode: 2000, is_stored=True)
    removed_index, changed_index, *_ = labels
    label_file.update_rows({changed_index: LabelStatus.FAILURE}, [removed_index], {})
    label_file.table.write(path)
    notes = {index: {header[2]: 'a;b,"c"\né'} for index in labels}
    labels = {index: step for index, step in labels.items() if index != removed_index}
    labels[changed_index] = LabelStatus.FAILURE
    assert read_demo_labels(path) == labels
    assert read_label_file(path, EPISODE_NAMES, lambda episode: 2000).list_notes() == notes
    write_labels(path, labels)
    assert read_demo_labels(path) == labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("30,1", r"line 2: episode must be an index in \[0, 29\].*, got '30'"),
        (",4", "episode must be .*, got ''"),
        ("1,2000", r"in \[0, 1999\]"),
        ("1,-1", "'-1'"),
        ("1,no", "'no'"),
        ("1,1.000", "'1.000'"),
        ("1,1,234", "at most 2 cells, got 3"),
        ("1,3\n1,", "line 3: episode 1 must have one label, got 3 and None"),
    ],
)
def test_invalid_row_is_rejected_with_its_line_number(tmp_path, rows, message):
    (path := tmp_path / "labels.csv").write_text(f"episode,failure_step\n{rows}\n")
    with pytest.raises(DataError, match=message):
        read_demo_labels(path)


@pytest.mark.parametrize(
    "text",
    [
        "episode,outcome\n0,success\n1,Failure\n2,",
        "episode,outcome\n0,TRUE\n1,FALSE",
        "Episode;Success\n0;1,0\n1;0",
        "episode_index,failed\n0,no\n1,yes",
        "episode,label\ndemo_0,safe\ndemo_1,unsafe",
        "episode,outcome,failure_step\n0,success,\n1,failure,",
    ],
)
def test_outcomes_are_read_with_the_polarity_of_their_column(tmp_path, text):
    (path := tmp_path / "labels.csv").write_text(text)
    assert read_demo_labels(path) == {0: None, 1: LabelStatus.FAILURE}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,label\n0,1", "line 2: label must be success or failure.*got '1'"),
        ("episode,outcome\n0,timeout", "got 'timeout'"),
        ("episode,success,failure_step\n0,false,", "must say whether the episode is safe or fails"),
        ("episode,comment\n0,slipped", "columns episode and either failure_step"),
    ],
)
def test_ambiguous_outcome_is_rejected(tmp_path, text, message):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_demo_labels(path)


def test_numeric_name_is_never_read_as_an_index(tmp_path):
    path, names = tmp_path / "labels.csv", ["1", "2", "007"]
    path.write_text("episode,failure_step\n2,5\n7,6")
    assert read_demo_labels(path, names) == {1: 5, 2: 6}
    path.write_text("episode_index,failure_step\n2,5")
    assert read_demo_labels(path, names) == {2: 5}
    path.write_text("episode,failure_step\n0,5")
    with pytest.raises(DataError, match="because the names are numbers"):
        read_demo_labels(path, names)
