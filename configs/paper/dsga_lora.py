_base_ = ["decoder_only.py"]

model = dict(
    backbone=dict(adapters=dict(dsga=dict(type="DSGA", zero_init=False), lora=dict(type="LoRA")))
)
