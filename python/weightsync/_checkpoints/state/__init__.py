"""The contents of resume state. Both saving and resuming use these modules."""
