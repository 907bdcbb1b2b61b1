"""From encoder features to foreground maps, prompts and objects."""
