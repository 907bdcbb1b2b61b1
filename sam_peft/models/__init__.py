"""SAM, its adapters, the heads and the models that configs name."""
