"""Compile a `FilterStep` for a device."""
