"""The world model: an encoder from observations to features, and dynamics that predict them under actions."""
