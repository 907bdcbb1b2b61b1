# mmseg's U-Net, from scratch and with no SAM, on the focal, Dice and boundary loss.
_base_ = ["../_base_/mmseg_crops.py", "../_base_/mixed_runtime.py"]

norm = dict(type="GN", num_groups=8)
model = dict(
    backbone=dict(type="UNet", base_channels=16, norm_cfg=norm),
    decode_head=dict(
        type="FCNHead",
        in_channels=16,
        channels=16,
        num_convs=1,
        concat_input=False,
        num_classes=2,
        norm_cfg=norm,
        loss_decode=dict(type="sam_peft.CombinedDecodeLoss"),
    ),
)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
default_hooks = dict(visualization=dict(type="SegVisualizationHook", interval=1))
