"""Registers every part. Configs name this module in `custom_imports`."""
