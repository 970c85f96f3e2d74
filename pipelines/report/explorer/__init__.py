"""The episode explorer: its data, its template and its scripts."""
