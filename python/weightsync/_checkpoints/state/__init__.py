"""What resume state holds, for both saving and resuming."""
