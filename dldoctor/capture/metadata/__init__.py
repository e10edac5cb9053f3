"""Read-only inspection of loaders, batches and ranks."""
