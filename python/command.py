#!python
"""The `weightsync` command of a repaired wheel, whose program lies beside the package.

It replaces auditwheel's script, which misses an install with --user or --target.
"""

import importlib.util
import os
import sys

package = importlib.util.find_spec("weightsync")
if package is None or package.origin is None:
    sys.exit("weightsync: its package is not on this Python's path")
os.execv(f"{os.path.dirname(package.origin)}.scripts/weightsync", sys.argv)
