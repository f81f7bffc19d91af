"""Copies checkpoints to object stores, the Hub and MLflow."""
