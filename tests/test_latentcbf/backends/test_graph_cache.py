"""Graphs are traced once, and a stored graph is used only for the weights, settings and source that produced it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.backends import graph_cache, graph_key, onnx_export
from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.control.step import FilterStep
from latentcbf.filter import store_graphs
from latentcbf.models.checkpoint import PRETRAINED_DIRECTORY, FilterCheckpoint
from latentcbf.runtime.backend import STEP_METHOD_NAMES
from latentcbf.runtime.onnx_session import OnnxSession


def create_graph(value, external_directory=None):
    """Return a model whose output is the constant `value`, optionally from a file in `external_directory`."""
    tensor = onnx.numpy_helper.from_array(np.float32([value]))
    if external_directory:
        (external_directory / "tensor").write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, "tensor")
        tensor.ClearField("raw_data")
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["y"], value=tensor)], "g", [], [output])
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    ).SerializeToString()


def load_value(key, traced_value, stored_directory=None):
    """Return the output of the graph with `key` in a new process, in which a trace would give `traced_value`."""
    graph_cache.get_loaded_sessions(key).clear()
    return graph_cache.load_session(key, lambda: create_graph(traced_value), stored_directory)({})[0].item()


def compute_keys(checkpoint):
    backend = CompiledStep(FilterStep.from_checkpoint(checkpoint), checkpoint.lookahead)
    return {name: onnx_export.compute_method_key(*backend.prepare_method(name)) for name in STEP_METHOD_NAMES}


def find_changed_methods(first_keys, checkpoint):
    return {name for name, key in compute_keys(checkpoint).items() if key != first_keys[name]}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(graph_cache.CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return graph_cache.get_cache_directory()


def test_another_process_loads_the_stored_graphs_and_writes_nothing(tmp_path):
    directory = shutil.copytree(PRETRAINED_DIRECTORY / "dubins", tmp_path / "filter")
    store_graphs(directory)
    paths = {*tmp_path.rglob("*")}
    script = "from latentcbf.backends import onnx_export; onnx_export.trace_function = None\n"
    script += "import latentcbf; latentcbf.SafetyFilter.load('filter', decay=0.3, delay=2, drift='episode')"
    environment = os.environ | {graph_cache.CACHE_DIRECTORY_VARIABLE: str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert {*tmp_path.rglob("*")} == paths


def test_filters_in_one_process_share_their_sessions():
    first, second = (SafetyFilter.load("pretrained:dubins", decay=decay).backend for decay in (0.1, 0.2))
    assert all(first.compile_method(name) is second.compile_method(name) for name in STEP_METHOD_NAMES)


@pytest.mark.parametrize(
    ("settings", "thresholds", "expected"),
    [
        ({"decay": 0.1, "delay": 3, "drift": "episode"}, {"value_threshold": 0.01, "risk": 0.3}, set()),
        ({"mode": "qp"}, {}, {"decide"}),
        ({"jolt": 0.123}, {}, {"decide"}),
        ({"locked": [2]}, {}, {"decide"}),
        ({"weights": [1, 2, 1, 1, 1, 1, 1]}, {}, {"decide"}),
        ({}, {"hold_steps": 11}, {"decide"}),
        ({"drift": "none"}, {}, {"observe", "decide"}),
        ({}, {"cameras": None}, {"observe", "decide"}),
    ],
)
def test_a_setting_changes_the_keys_of_the_graphs_that_depend_on_it(bag_filter, settings, thresholds, expected):
    checkpoint = bag_filter.checkpoint
    changed = replace(checkpoint.override_keys(settings), thresholds=replace(checkpoint.thresholds, **thresholds))
    assert find_changed_methods(compute_keys(checkpoint), changed) == expected


def test_the_keys_cover_weights_in_memory_and_the_source(monkeypatch):
    checkpoint = FilterCheckpoint.load("pretrained:dubins")
    keys = compute_keys(checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(graph_key, "SOURCE_DIGEST", "another version")
        assert find_changed_methods(keys, checkpoint) == {*STEP_METHOD_NAMES}
    checkpoint.safety_model.world_model.dynamics.log_emission[0] += 1e-3
    assert find_changed_methods(keys, checkpoint) == {*STEP_METHOD_NAMES}


def test_the_source_digest_changes_with_a_traced_module(tmp_path):
    (path := tmp_path / "latentcbf/control/modes/cbf.py").parent.mkdir(parents=True)
    path.write_text("PATH_POINT_COUNT = 17")
    digest = graph_key.compute_source_digest(tmp_path)
    path.write_text("PATH_POINT_COUNT = 18")
    assert graph_key.compute_source_digest(tmp_path) != digest


def test_a_network_with_unidentified_code_has_no_key():
    network = torch.nn.Linear(1, 1)
    assert graph_key.compute_graph_key(network)
    network.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert graph_key.compute_graph_key(network) is None


def test_the_user_cache_replaces_a_trace(cache_directory):
    assert [load_value("a", 1), load_value("a", 2), load_value("b", 3), load_value(None, 4)] == [1, 1, 3, 4]
    assert len([*cache_directory.iterdir()]) == 2


@pytest.mark.parametrize("defect", ["truncated", "renamed", "invalid", "external"])
def test_a_defective_stored_graph_is_traced_again(cache_directory, tmp_path, monkeypatch, defect):
    monkeypatch.chdir(tmp_path)
    graph_cache.write_graph(tmp_path, "a", create_graph(1))
    assert load_value("a", 2, tmp_path) == 1
    if defect == "truncated":
        os.truncate(tmp_path / "a.graph", 50)
    elif defect == "renamed":
        graph_cache.write_graph(tmp_path, "b", create_graph(1))
        (tmp_path / "b.graph").replace(tmp_path / "a.graph")
    else:
        graph_cache.write_graph(tmp_path, "a", b"text" if defect == "invalid" else create_graph(1, tmp_path))
    assert load_value("a", 2, tmp_path) == 2


def test_a_graph_with_external_data_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="got one with external data"):
        OnnxSession(create_graph(1, tmp_path))


def test_an_unwritable_cache_is_skipped(cache_directory):
    cache_directory.parent.write_text("a file in place of the directory")
    assert [load_value("a", 1), load_value("a", 2)] == [1, 2]


def test_the_least_recently_used_graph_is_evicted(cache_directory, monkeypatch):
    for index, key in enumerate("ab"):
        load_value(key, 1)
        os.utime(cache_directory / f"{key}.graph", (index, index))
    monkeypatch.setattr(graph_cache, "MAX_CACHE_BYTES", 2 * (cache_directory / "a.graph").stat().st_size)
    load_value("a", 1), load_value("c", 1)
    assert {path.stem for path in cache_directory.iterdir()} == {"a", "c"}
