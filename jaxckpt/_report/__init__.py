"""Plans, refusals and snapshots in words and pictures. None of it loads with the package."""
