_base_ = ["decoder_only.py"]

model = dict(backbone=dict(adapters=dict(lora=dict(type="LoRA"))))
