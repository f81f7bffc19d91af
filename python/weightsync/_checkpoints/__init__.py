"""Adapts frameworks to checkpoints: what lies beside the weights, resume state, and uploads."""
