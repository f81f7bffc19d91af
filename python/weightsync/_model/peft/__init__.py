"""PEFT's adapters: how to merge each into its layer, or send it as tensors of its own."""
