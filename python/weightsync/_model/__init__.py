"""Reads a PyTorch model: which tensors it has, under which names, and which shards are here."""
