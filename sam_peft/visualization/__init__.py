"""Overlays, the report and pictures of what a model has learnt."""
