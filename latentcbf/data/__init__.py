"""Read, label and store episodes."""
