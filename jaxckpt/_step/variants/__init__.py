"""The variants that only a training step can have, one to a file."""
