"""One training step as a program: the loss, its microbatches and the optimizer's update."""
