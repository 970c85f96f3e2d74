"""`latentcbf bench`."""

import json

import pytest


def test_bench_reports_latency_memory_and_ratios(run_cli, tmp_path):
    run_cli("bench", "task=dubins", "size=tiny", f"run_dir={tmp_path}")
    results = json.loads((tmp_path / "bench.json").read_text())["dubins"]
    for latency in (results["step"], results["replan"]):
        assert latency["p50_ms"] <= latency["p99_ms"]
        assert latency["ratio"] == pytest.approx(latency["baseline_p50_ms"] / latency["p50_ms"])
        assert latency["eager_ratio"] == pytest.approx(latency["eager_p50_ms"] / latency["p50_ms"])
    assert results["candidates"]["p50_ms"] > 0 and results["tensor_step"]["p50_ms"] > 0
    assert results["imagination"]["per_second"] > 0 and results["memory"]["steps"] == 200
