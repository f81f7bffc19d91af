"""The files that make an export load in transformers, PEFT and diffusers."""
