"""A vLLM platform plugin, with which vLLM's CUDA wheel serves on a CPU with nothing compiled.

It supplies operators and collectives only. vLLM's scheduler, loaders and routes are its own.
test_operators.py checks the results against transformers.
"""


def platform():
    return "plain_cpu.platform.PlainCpuPlatform"
