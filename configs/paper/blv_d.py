_base_ = ["decoder_only.py"]

model = dict(
    backbone=dict(
        adapters=dict(
            ba=dict(type="Bottleneck", zero_init=False),
            lora=dict(type="LoRA"),
            vpt=dict(type="VPT", grid=64),
        )
    )
)
