"""The functions that the benchmark times on the training device. On a GPU they run as CUDA graphs."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from latentcbf import SafetyFilter

CANDIDATE_COUNT = 7600  # as many actions as the paper scores on its arm
WARM_UP_CALL_COUNT = 3


@torch.no_grad()
def capture_graph(function: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Return a function that replays `function` as a CUDA graph and waits for it. On a CPU, return `function`."""
    if device.type != "cuda":
        return function
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries allocate their workspaces in the first calls
            for _ in range(WARM_UP_CALL_COUNT):
                function()
        with torch.cuda.graph(graph, stream=stream):
            function()

    def replay_graph(captured_function: Callable[[], Any] = function) -> None:  # its closure owns the graph's inputs
        graph.replay()
        torch.cuda.synchronize(device)

    return replay_graph


def prepare_candidate_scoring(safety_filter: SafetyFilter, device: torch.device) -> Callable[[], Any]:
    """Return a function that finds the safest of `CANDIDATE_COUNT` actions."""
    safety_model = deepcopy(safety_filter.checkpoint.safety_model).to(device)
    z = torch.zeros(1, safety_model.world_model.latent_size, device=device)
    actions = 2 * torch.rand(1, CANDIDATE_COUNT, safety_filter.spec.action_size, device=device) - 1
    return capture_graph(lambda: safety_model.compute_q(z, actions).argmax(), device)


def prepare_tensor_step(safety_filter: SafetyFilter, device: torch.device) -> Callable[[], Any]:
    """Return a function that runs one robot's whole step, with the solver, on tensors that are already on `device`."""
    tensor_filter = safety_filter.create_tensor_filter(1, device)
    inputs = tensor_filter.examples
    return capture_graph(lambda: tensor_filter(inputs["state"], inputs, inputs["action"]), device)
