"""Loads a checkpoint into a model and its training state."""
