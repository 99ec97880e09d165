"""The driver behind `train_step`, which plans a step, runs it, and records its gradients."""
