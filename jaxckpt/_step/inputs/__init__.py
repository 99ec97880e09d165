"""A step's state and batch: what they hold, and where they are placed."""
