# Data parallel over a TPU slice. `sync` is read when train_step gets a mesh with a "data" axis.
accumulation: mixed_precision
compute_dtype: bfloat16
clip_norm: 1.0
sync: overlapped  # Reduce each bucket of gradients while the backward pass goes on.
bucket_size: 32 MiB

memory:
  max_memory_usage: 14 GiB  # For each chip. A v5e has 16 GiB, and the runtime needs some.
