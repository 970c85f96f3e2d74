"""Adapters from a filter to other frameworks."""
