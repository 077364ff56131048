"""The optimizer, its state and the row engine."""
