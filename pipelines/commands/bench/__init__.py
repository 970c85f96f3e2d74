"""`latentcbf bench`: time the filter and a baseline in one process, on one core."""
