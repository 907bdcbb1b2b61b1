# The default recipe with no adapter: only the heads learn. The other methods add theirs to it.
_base_ = ["../dsga_lora.py"]

model = dict(backbone=dict(adapters=dict(_delete_=True)))
