"""Reads torch's own checkpoint formats, without running any code from their pickles."""
