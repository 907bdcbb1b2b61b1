"""Running a recipe: configs, hooks, checkpoints, device and precision."""
