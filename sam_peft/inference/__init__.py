"""Tiling, results, traits and the files that prediction writes."""
