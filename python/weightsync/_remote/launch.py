"""Runs one of weightsync's modules as a program, without importing the package and so torch.

Its arguments are the module's name, and the parent's `sys.path`.
"""

import os
import runpy
import sys
import types

if __name__ == "__main__":
    module, sys.path[:] = sys.argv[2], sys.argv[3:]
    package = sys.modules["weightsync"] = types.ModuleType("weightsync")
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    runpy.run_module(module, run_name="__main__")
