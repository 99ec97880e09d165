"""Axes whose slices read their neighbours' rows, or take over their state."""
