"""From a function to its graph, with the rewrites that keep its results and let it be sliced."""
