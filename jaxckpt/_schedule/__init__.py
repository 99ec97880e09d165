"""Gradients over devices: reducing them, early if asked, and gathering sharded weights."""
