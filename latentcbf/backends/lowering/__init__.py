"""Lower a torch function to an ONNX model with as few operations as possible.

A step's tensors are so small that its duration is proportional to its operation count. All shapes are static, so
constants are folded, and most reshapes, slices and scalings need no operation.
"""
