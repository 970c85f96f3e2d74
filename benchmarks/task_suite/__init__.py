"""The implementation of benchmarks/tasks.py."""
