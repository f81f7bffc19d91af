"""Folders and URLs that hold versions or checkpoints, and the programs that call fsspec."""
