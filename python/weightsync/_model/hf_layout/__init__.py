"""The names and layouts that a model's tensors have in a Hugging Face checkpoint."""
