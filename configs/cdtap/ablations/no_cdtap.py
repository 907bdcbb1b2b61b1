# No CNN, support or prompt: each class has a high-level token of its own.
_base_ = ["../cdtap.py"]

model = dict(auto_prompt=None)
