"""Pipeline parallelism: each rank holds a stretch of the model's blocks, and micro-batches pass through them."""
