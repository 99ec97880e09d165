"""The training step: its state, inputs, program and variants, and the driver that runs it."""
