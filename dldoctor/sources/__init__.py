"""Inputs other than a recorded run: training logs, profiler traces and running processes."""
