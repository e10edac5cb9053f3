"""Detect a batch that hangs or a worker that dies, and find its stack and sample."""
