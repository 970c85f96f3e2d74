"""Devices, process groups and worker pools."""
