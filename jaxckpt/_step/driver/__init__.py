"""`train_step`: it plans the step's program, runs it, and records its gradients."""
