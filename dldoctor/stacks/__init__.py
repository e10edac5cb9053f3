"""Stack construction and classification, shared by capture, attach and diagnosis."""
