"""Errors whose cause is the user's data. Their messages state the remedy."""


class DataError(ValueError):
    """The episodes or labels cannot be read, or are inconsistent."""


class TrainingValidationError(ValueError):
    """The data or a trained network cannot distinguish safety from failure."""
