"""The models that configs name."""
