"""The proxy, between a policy server and clients that the tests start on loopback."""

import json
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import Server, serve

from latentcbf.integrations.openpi import FilterProxy
from latentcbf.integrations.openpi_config import ProxyConfig
from latentcbf.integrations.openpi_messages import decode_message, encode_message
from pipelines.config.loader import compose_config

ROOT = Path(__file__).parents[3]
OPENPI_PYTHON = ROOT / ".venv-openpi" / "bin" / "python"
CHUNK = np.zeros((8, 1), np.float32)  # drives straight, into an obstacle
UPSTREAM_REPLIES = {
    "normal": encode_message({"actions": CHUNK, "policy_timing": {"infer_ms": 1.0}}),
    "error": "Traceback: out of memory",
    "wide": encode_message({"actions": np.zeros((8, 2))}),
    "empty": encode_message({}),
    "large": encode_message({"actions": np.zeros((20_000, 1))}),
    "nan": encode_message({"actions": CHUNK * np.nan}),
}


def serve_policy(connection):
    """Act as an openpi server. The observation's `behavior` selects the reply."""
    connection.send(encode_message({"authorization": connection.request.headers.get("Authorization")}))
    for payload in connection:
        behavior = decode_message(payload, "the request").get("behavior", "normal")
        if behavior == "disconnect":
            return
        if behavior != "timeout":
            connection.send(UPSTREAM_REPLIES[behavior])


@contextmanager
def run_server(server):
    """Run `server` in a thread, and yield its URL."""
    with server:
        threading.Thread(target=server.serve_forever).start()
        yield "ws://{}:{}".format(*server.socket.getsockname())


@contextmanager
def open_client(url):
    """Yield a function that sends an observation, and returns the reply or the text of the error."""
    with connect(url, proxy=None) as connection:
        connection.recv(30)

        def infer(observation):
            connection.send(observation if isinstance(observation, bytes) else encode_message(observation))
            reply = connection.recv(30)
            return reply if isinstance(reply, str) else decode_message(reply, "the reply")

        yield infer


@pytest.fixture(scope="module")
def upstream_url():
    with run_server(serve(serve_policy, "127.0.0.1", 0)) as url:
        yield url


@pytest.fixture(scope="module")
def default_config(upstream_url):
    return ProxyConfig(**compose_config([f"serve.upstream={upstream_url}", "serve.port=0"]).serve)


@pytest.fixture
def start_proxy(default_config, dubins_filter):
    """Return a function that starts a proxy with some `serve.*` settings, and returns its URL."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            run_server(FilterProxy(dubins_filter, replace(default_config, **settings)).create_server())
        )


@pytest.fixture
def observation(dubins_env):
    return dubins_env.reset(seed=0, options={"state": [-0.8, 0.6, 0]})[0]


@pytest.mark.skipif(not OPENPI_PYTHON.exists(), reason=".ci/install creates the environment of openpi-client")
def test_the_openpi_client_receives_filtered_actions_and_errors(start_proxy, dubins_filter, observation, tmp_path):
    np.savez(tmp_path / "observation.npz", **observation)
    script = ROOT / "tests" / "fixtures" / "run_openpi_client.py"
    result = json.loads(subprocess.check_output([OPENPI_PYTHON, script, start_proxy(), tmp_path / "observation.npz"]))
    assert result["metadata"] == {"authorization": "Api-Key test-key"}
    assert result["actions"] == dubins_filter.filter_chunk(observation, CHUNK).actions.tolist() != CHUNK.tolist()
    assert result["safety"]["intervened"] and "out of memory" in result["error"]


@pytest.mark.parametrize("executed_steps", [None, 3])
def test_each_client_receives_what_its_own_filter_returns(
    start_proxy, dubins_filter, dubins_env, observation, executed_steps
):
    url, reference_filter, executed = start_proxy(executed_steps=executed_steps), dubins_filter.copy(), None
    assert url.startswith("ws://127.0.0.1:")
    other_observation = observation
    with open_client(url) as infer, open_client(url) as infer_other:
        for _ in range(4):
            infer_other(other_observation)
            reply, expected = infer(observation), reference_filter.filter_chunk(observation, CHUNK, executed)
            assert np.array_equal(reply["actions"], expected.actions) and reply["policy_timing"] == {"infer_ms": 1.0}
            assert reply["safety"]["status"] == expected.status
            for action in (executed := reply["actions"][:executed_steps]):
                observation, *_, info = dubins_env.step(action)
                assert not info["failure"]


def test_a_changed_key_or_a_pause_starts_an_episode(start_proxy, observation):
    with open_client(start_proxy(episode_key="episode")) as infer:
        first, second, third = (infer(observation | {"episode": index})["actions"].tolist() for index in (0, 0, 1))
        assert first == third != second
    with open_client(start_proxy(episode_timeout=0.05)) as infer:
        infer(observation)
        time.sleep(0.1)
        assert infer(observation)["actions"].tolist() == first


def test_observation_keys_select_nested_split_and_channels_first_entries(start_proxy, dubins_filter, observation):
    url = start_proxy(observation_keys={"image": "images/top", "proprio": ["observation/cos", "observation/sin"]})
    request = dict(zip(("observation/cos", "observation/sin"), observation["proprio"], strict=True))
    with open_client(url) as infer:
        reply = infer(request | {"images": {"top": observation["image"].transpose(2, 0, 1)}})
    assert np.array_equal(reply["actions"], dubins_filter.filter_chunk(observation, CHUNK).actions)


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ({"behavior": "error"}, {}, "the policy server failed: Traceback: out of memory"),
        ({"behavior": "disconnect"}, {}, "the connection to the policy server is closed"),
        ({"behavior": "timeout"}, {"upstream_timeout": 1}, "must reply within serve.upstream_timeout, 1 s"),
        ({"behavior": "wide"}, {}, "must have actions of shape (horizon, 1), got float64 of shape (8, 2)"),
        ({"behavior": "empty"}, {}, "must have actions of shape (horizon, 1), got the keys []"),
        ({"behavior": "large"}, {"max_message_megabytes": 0.1}, "message too big"),
        ({"image": np.zeros((32, 32, 3), np.uint8)}, {}, "must have shape (64, 64, 3)"),
        ({"proprio": None}, {}, "the observation must contain 'proprio'"),
        ({}, {"executed_steps": 9}, "serve.executed_steps must be at most the horizon, 8, got 9"),
    ],
)
def test_a_failure_gives_an_error_and_closes_the_connection(start_proxy, observation, entries, settings, message):
    with open_client(start_proxy(**settings)) as infer:
        assert message in infer(observation | entries)
        with pytest.raises(ConnectionClosed):
            infer(observation)


def test_a_filter_exception_gives_no_action_and_a_nonfinite_chunk_gives_a_fault(
    start_proxy, dubins_filter, observation, monkeypatch
):
    url = start_proxy()
    with monkeypatch.context() as patch, open_client(url) as infer:
        patch.setattr(type(dubins_filter), "filter_chunk", lambda *_, **__: 1 / 0)
        assert "ZeroDivisionError" in infer(observation)
    with open_client(url) as infer:
        reply = infer(observation | {"behavior": "nan"})
    assert reply["safety"]["status"] == "fault" and np.isfinite(reply["actions"]).all()


def test_invalid_requests_are_refused(start_proxy, observation):
    url = start_proxy(max_message_megabytes=0.1)
    object_array = {b"__ndarray__": True, b"dtype": "|O", b"shape": [1], b"data": bytes(8)}
    for payload, message in ((b"\xc1", "must be a msgpack map"), (msgpack.packb({"image": object_array}), "dtype")):
        with open_client(url) as infer:
            assert message in infer(payload)
    with open_client(url) as infer, pytest.raises(ConnectionClosed, match="message too big"):
        infer(observation | {"padding": bytes(200_000)})
    with pytest.raises(InvalidStatus, match="403"), connect(url, origin="http://127.0.0.1", proxy=None):
        pass


def test_a_policy_server_that_refuses_the_connection_is_reported(start_proxy):
    server = serve(serve_policy, "127.0.0.1", 0, process_request=lambda connection, _: connection.respond(401, ""))
    expected_error = pytest.raises(ConnectionClosed, match=r"cannot connect to serve\.upstream.*401")
    with run_server(server) as url, expected_error, open_client(start_proxy(upstream=url)):
        pass


def test_the_command_serves_until_interrupted_and_logs_each_connection_as_an_episode(
    run_cli, upstream_url, observation, monkeypatch, tmp_path
):
    def serve_two_clients(server, serve_forever=Server.serve_forever):
        threading.Thread(target=serve_forever, args=[server]).start()
        for _ in range(2):
            with open_client("ws://{}:{}".format(*server.socket.getsockname())) as infer:
                assert infer({"top": observation["image"], "proprio": observation["proprio"]})["safety"]["intervened"]
        raise KeyboardInterrupt

    monkeypatch.setattr(Server, "serve_forever", serve_two_clients)
    settings = "filter=pretrained:dubins", "serve.observation_keys={image:top}", f"serve.log={tmp_path / 'log.jsonl'}"
    assert "must be the policy server's URL" in run_cli("serve", *settings, fails=True)
    assert "ws://127.0.0.1:" in run_cli("serve", *settings, f"serve.upstream={upstream_url}", "serve.port=0")
    assert {json.loads(line)["episode"] for line in (tmp_path / "log.jsonl").read_text().splitlines()} == {0, 1}
