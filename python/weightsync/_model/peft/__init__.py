"""PEFT's adapters: how each changes its layer, merged or as tensors of its own."""
