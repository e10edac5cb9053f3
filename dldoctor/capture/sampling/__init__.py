"""Statistical sampling of the stacks of threads that fetch batches."""
