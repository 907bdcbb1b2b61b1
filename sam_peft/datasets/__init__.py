"""Training samples: shots, the working scale, crops, episodes and the drawn sample."""
