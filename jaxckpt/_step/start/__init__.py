"""`step.init`: making each leaf of the first state in its place."""
