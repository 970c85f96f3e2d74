"""`latentcbf improve`: safe reinforcement learning under a filter."""
