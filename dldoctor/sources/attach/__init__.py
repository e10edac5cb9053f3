"""Sample a running job from another process, without modifying or pausing it."""
