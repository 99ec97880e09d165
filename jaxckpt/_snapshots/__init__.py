"""Gradient snapshots: staged on the host, combined, compressed, stored and read back."""
