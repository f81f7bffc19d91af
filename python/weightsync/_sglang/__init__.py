"""The plugin that SGLang loads in each of its processes. docs/sglang.md describes it."""

import os


def register() -> None:
    """SGLang runs every installed plugin by default, so this one waits to be named."""
    if "weightsync" in (each.strip() for each in os.environ.get("SGLANG_PLUGINS", "").split(",")):
        from weightsync._sglang import hooks

        hooks.install()
