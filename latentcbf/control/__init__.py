"""One filter step, as a pure function of tensors."""
