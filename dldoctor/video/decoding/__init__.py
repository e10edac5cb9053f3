"""The default backend of `read_frames`: frame-exact random access with PyAV."""
