"""One module for each way in which a trainer shards its parameters."""
