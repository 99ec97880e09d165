"""A function as a flat graph: tracing it, what is known of its primitives, and running it."""
