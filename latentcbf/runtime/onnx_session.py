"""Run an ONNX model on one core.

A filter step consists of hundreds of small operations. ONNX Runtime executes them in less time than torch needs to
dispatch them.
"""

import os
import re

import numpy as np

from latentcbf.runtime.backend import Arrays

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import; ONNX Runtime otherwise sends telemetry
import onnxruntime

# A tensor names an external file under the key "location". In every protobuf encoding that string is contiguous, and
# follows its length as a varint, which ends in one of these bytes.
EXTERNAL_DATA_KEY = re.compile(rb"location(?<=[\x00\x08]location)")


class OnnxSession:
    """A serialised ONNX `model` as a function of named inputs. Inputs that the model does not use are ignored.

    Without `optimize`, the model loads faster and runs more slowly.

    Raises:
        ValueError: `model` is invalid, or refers to another file.
    """

    def __init__(self, model: bytes, optimize: bool = True) -> None:
        if EXTERNAL_DATA_KEY.search(model):
            raise ValueError("an ONNX model must hold all of its tensors, got one with external data")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_mem_reuse = options.enable_cpu_mem_arena = False  # both are slower for small tensors
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the file's order, which is faster
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.load_model_format", "ONNX")
        try:
            self.model, self.session = model, onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # the errors of ONNX Runtime have no narrower base class
            raise ValueError(f"ONNX Runtime cannot load the model: {error}") from error
        self.input_names = [argument.name for argument in self.session.get_inputs()]
        self.output_names = [argument.name for argument in self.session.get_outputs()]

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        return self.session.run(self.output_names, {name: inputs[name] for name in self.input_names})

    def __reduce__(self) -> tuple:
        return OnnxSession, (self.model,)
