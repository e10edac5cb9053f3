"""Instrumentation of torch, of multiprocessing's queues and of the job's iterables."""
