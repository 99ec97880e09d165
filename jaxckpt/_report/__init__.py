"""Plans, refusals and snapshots in words and pictures, and `plan.verify`."""
