"""GPU timing that never synchronizes the device, starts CUDA or creates a context."""
