"""The training step: a loss and an optimizer, planned and compiled as one program."""
