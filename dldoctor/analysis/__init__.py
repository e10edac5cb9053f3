"""Numeric analysis of recorded runs. Functions return values; the diagnosis package formats them as text."""
