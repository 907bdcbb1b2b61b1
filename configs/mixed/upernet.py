# SAM's encoder with DSGA and LoRA, under mmseg's UPerNet.
_base_ = ["../_base_/mmseg_crops.py", "../_base_/mixed_runtime.py"]

model = dict(
    backbone=dict(
        type="sam_peft.SAMPyramid",
        weights="vit_b",
        adapters=dict(dsga=dict(type="DSGA"), lora=dict(type="LoRA")),
        out_channels=128,
    ),
    decode_head=dict(
        type="UPerHead",
        in_channels=[128] * 4,
        in_index=[0, 1, 2, 3],
        channels=128,
        num_classes=2,
        norm_cfg=dict(type="GN", num_groups=32),
        loss_decode=dict(type="CrossEntropyLoss", avg_non_ignore=True),
    ),
)
default_hooks = dict(visualization=dict(type="SegVisualizationHook", interval=1))
