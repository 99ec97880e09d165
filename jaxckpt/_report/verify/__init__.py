"""Checking a plan against plain JAX, on the user's own arguments."""
