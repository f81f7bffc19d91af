"""The engine's API: the receiver, pins, and the slots that a version is written to."""
