"""The network definitions and the filter checkpoint."""
