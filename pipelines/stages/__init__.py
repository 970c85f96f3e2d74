"""The stages of a run. Each loads its inputs, calls the library, and saves its outputs."""
