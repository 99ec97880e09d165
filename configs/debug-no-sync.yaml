# Find the device or the layer that goes wrong: nothing is reduced, recomputed or overwritten.
sync: no_sync  # With a mesh, each replica trains its own copy and reports its own metrics.
checkpointing: disabled

memory:
  enable_in_place_operations: false  # The state before a bad step stays valid.

# Keep the last five gradients in host memory, in `step.snapshots`.
snapshot_every: 1
snapshots:
  max_checkpoints: 5
