"""The parts of `./run bench`. docs/performance.md has the method and the figures."""
