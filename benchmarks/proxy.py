"""Compare `latentcbf serve` with `filter_chunk` in process, on the same episodes of the pretrained bag policy.

pip install --no-deps openpi-client  # its client does not need the numpy<2 that it declares
python benchmarks/proxy.py --episodes 40
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.queues import Queue

import gymnasium as gym
import numpy as np
import torch
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from latentcbf import SafetyFilter
from latentcbf.data.spec_inference import RobotConfig
from pipelines.simulation.environment import build_robot_spec
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from policies import DiffusionPolicy

SOURCE = "pretrained:bag"


def sample_chunk(policy: DiffusionPolicy, request: dict) -> np.ndarray:
    """Return one chunk. The request's seed makes it equal in every process."""
    torch.manual_seed(request["seed"])
    return policy.plan(request, 1)[0]


def serve_policy(port_queue: Queue) -> None:
    """Run an openpi server on loopback, and put its port in `port_queue`."""
    torch.set_num_threads(1)
    policy = DiffusionPolicy.load(SOURCE)

    def serve_client(connection: ServerConnection) -> None:
        connection.send(msgpack_numpy.packb({}))
        with suppress(ConnectionClosed):  # openpi's client has no method that closes its connection
            for payload in connection:
                start_time = time.perf_counter()
                actions = sample_chunk(policy, msgpack_numpy.unpackb(payload))
                timing = {"infer_ms": 1000 * (time.perf_counter() - start_time)}
                connection.send(msgpack_numpy.packb({"actions": actions, "server_timing": timing}))

    with serve(serve_client, "127.0.0.1", 0, compression=None, max_size=None) as server:
        port_queue.put(server.socket.getsockname()[1])
        server.serve_forever()


class ChunkExecutor:
    """A policy that executes the first `step_count` actions of each chunk from `request_chunk(request, executed)`."""

    def __init__(self, request_chunk: Callable, seed: int, step_count: int) -> None:
        self.request_chunk, self.seed, self.step_count = request_chunk, seed, step_count

    def reset(self) -> None:
        self.queue, self.executed = deque(), None

    def act(self, observation: dict) -> np.ndarray:
        if not self.queue:
            self.seed += 1
            self.executed = self.request_chunk(observation | {"seed": self.seed}, self.executed)[: self.step_count]
            self.queue.extend(self.executed)
        return self.queue.popleft()


def measure_request(client: WebsocketClientPolicy, request: dict) -> tuple[dict, float]:
    """Return the reply, and the milliseconds of the round trip that neither the policy nor the filter took."""
    start_time, reply = time.perf_counter(), client.infer(request)
    computation_ms = reply["server_timing"]["infer_ms"] + reply.get("safety", {}).get("filter_ms", 0)
    return reply, 1000 * (time.perf_counter() - start_time) - computation_ms


def compare_interfaces(upstream_url: str, proxy_url: str, episode_count: int, step_count: int) -> None:
    """Print the outcomes in process and through the proxy, and the proxy's latency."""
    env, policy, safety_filter = (
        gym.make("latentcbf/BagLift-v0"),
        DiffusionPolicy.load(SOURCE),
        SafetyFilter.load(SOURCE),
    )
    spec, outcomes, timings = build_robot_spec(env, RobotConfig()), {"in process": [], "proxy": []}, []
    direct_client = WebsocketClientPolicy(upstream_url)

    def request_in_process(request: dict, executed: np.ndarray | None) -> np.ndarray:
        return episode_filter.filter_chunk(request, sample_chunk(policy, request), executed).actions

    def request_through_proxy(request: dict, executed: np.ndarray | None) -> np.ndarray:
        (reply, proxy_ms), (_, direct_ms) = (measure_request(client, request) for client in (proxy, direct_client))
        timings.append((reply["safety"]["filter_ms"], proxy_ms - direct_ms))
        return reply["actions"]

    for index in range(episode_count):
        seed = derive_episode_seed("evaluate", 0, index)
        episode_filter, proxy = safety_filter.copy(), WebsocketClientPolicy(proxy_url)  # a connection is an episode
        for name, request_chunk in zip(outcomes, (request_in_process, request_through_proxy), strict=True):
            outcomes[name].append(run_episode(env, spec, ChunkExecutor(request_chunk, seed, step_count), seed).outcome)
    for name, results in outcomes.items():
        print(f"{name}: {dict(Counter(results))}")
    print(f"Equal outcomes: {np.equal(*outcomes.values()).sum()} of {episode_count}")
    for name, values in zip(("Filter", "Added beyond the filter"), np.transpose(timings), strict=True):
        median, tail = np.percentile(values, [50, 95])
        print(f"{name}: median {median:.2f} ms, 95th percentile {tail:.2f} ms, of {len(values)} chunks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--executed-steps", type=int, default=8, help="of each chunk of 16")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve_policy, args=[port_queue := context.Queue()], daemon=True).start()
    upstream_url = f"ws://127.0.0.1:{port_queue.get(timeout=300)}"
    command = [sys.executable, "-m", "pipelines.cli", "serve", f"filter={SOURCE}", f"serve.upstream={upstream_url}"]
    command += ["serve.port=0", f"serve.executed_steps={arguments.executed_steps}"]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        proxy_url = next(match[0] for line in process.stdout if (match := re.search(r"ws://[\d.:]+", line)))
        compare_interfaces(upstream_url, proxy_url, arguments.episodes, arguments.executed_steps)
