_base_ = ["decoder_only.py"]

model = dict(
    backbone=dict(
        adapters=dict(ba=dict(type="Bottleneck"), lora=dict(type="LoRA"), vpt=dict(type="VPT"))
    )
)
optim_wrapper = dict(paramwise_cfg=dict(vpt=3e-3))
