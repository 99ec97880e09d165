"""One training step as a program: a loss, its microbatches and an optimizer."""
