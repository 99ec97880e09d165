"""Choosing what to split over an axis of the mesh."""
