"""Probes that turn hooked calls into records."""
