"""Foreground, region, object, counting and episode metrics."""
