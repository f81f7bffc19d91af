"""The checkpoint-engine backend `weightsync` for verl, which loads it through `verl.plugins`.

verl's engine releases are older than weightsync's plugins need. So a version goes to one copy in
host memory on each of the engines' nodes, and verl's own adapters load it from there.
docs/verl.md describes the order of a sync.
"""
