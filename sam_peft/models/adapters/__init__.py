"""Small trainable modules that attach to the frozen encoder's hook points."""
