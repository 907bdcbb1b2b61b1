_base_ = ["decoder_only.py"]

model = dict(
    backbone=dict(
        adapters=dict(ba=dict(type="Bottleneck"), dsga=dict(type="DSGA"), lora=dict(type="LoRA"))
    )
)
