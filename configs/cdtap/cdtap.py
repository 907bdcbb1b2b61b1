# The TAVP paper's method on a user's folder: a frozen SAM and ResNet-50, and a bank of views.
_base_ = ["../_base_/crops.py", "../_base_/schedule.py", "../_base_/runtime.py"]

model = dict(
    type="TAVP",
    legend=dict(task="regions", classes=["foreground"]),
    backbone=dict(type="SAMBackbone", weights="vit_b", adapters=dict()),
    cnn=dict(type="ResNetLevels", weights="resnet50"),
    auto_prompt=dict(type="AutoPrompt"),
    fusion=dict(type="MultiLevelFusion", pixels=False),
    mask_loss=dict(type="CombinedLoss", bce=0.2, dice=0.8, focal=0, boundary=0),
    prompt_loss=dict(type="CombinedLoss", bce=1, dice=1, focal=0, boundary=0),
    tiling=dict(size=224, overlap=16, region_zooms=(1, 1.4)),
)
train_dataloader = dict(
    dataset=dict(
        type="EpisodeDataset",
        task="regions",
        views=320,
        pipeline=[
            dict(type="RandomCrop", size=224, zoom=(0.8, 1.6), stretch=1.25),
            dict(type="RandomColour"),
        ],
    ),
)
train_cfg = dict(max_iters=2000)
optim_wrapper = dict(
    optimizer=dict(lr=3e-3, weight_decay=0.05),
    paramwise_cfg=dict(_delete_=True, lora=1e-3, dsga=1.5e-4, fusion=1e-3, head=1e-3),
)
