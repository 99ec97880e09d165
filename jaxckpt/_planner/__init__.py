"""From a graph to a recipe for recomputation, and from a recipe to a function again."""
