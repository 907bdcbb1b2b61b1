# No fused features and no high-level token: SAM's own mask token is read.
_base_ = ["../cdtap.py"]

model = dict(fusion=None)
