"""Prepares a save for the C++ core, on the trainer's thread."""
