"""Build a Diagnosis from a recorded run, an attach observation, a log or profiler traces."""
