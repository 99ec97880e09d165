"""`step.init`: creating each leaf of the first state directly in its sharding and memory."""
