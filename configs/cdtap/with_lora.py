# LoRA in SAM's encoder as well. The encoder then runs at every step.
_base_ = ["cdtap.py"]

model = dict(backbone=dict(adapters=dict(lora=dict(type="LoRA"))))
