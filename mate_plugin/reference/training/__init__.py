"""Training a run: its stages, its steps and its folder."""
