"""When a step's work runs: reducing gradients, updating weights, and fetching weights ahead."""
