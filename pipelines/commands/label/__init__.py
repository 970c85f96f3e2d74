"""`latentcbf label`: a page on localhost for labelling the first failed step of each episode."""
