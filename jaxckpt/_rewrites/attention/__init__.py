"""Recognizing attention in a loss, and running it in tiles or as a fused kernel."""
