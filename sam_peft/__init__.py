"""Adapt the Segment Anything Model from a few labelled images."""

__version__ = "0.1.0"
