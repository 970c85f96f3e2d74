"""Cache, resume and publish the outputs of stages."""
