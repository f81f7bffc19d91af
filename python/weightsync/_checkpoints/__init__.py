"""The Python side of checkpoints: config and tokenizer files, resume state, and uploads."""
