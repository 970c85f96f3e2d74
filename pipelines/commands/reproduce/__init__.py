"""`latentcbf reproduce`: the paper's tables and figures, compared with the published values."""
