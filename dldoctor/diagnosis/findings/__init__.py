"""Detect the causes of a slow loader.

`catalog` holds the advice, each cause's module holds its detectors for every source, and `runner` applies them.
"""
