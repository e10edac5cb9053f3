"""The data types that the sources produce and the diagnosis reads, and the on-disk run format."""
