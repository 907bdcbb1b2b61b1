# One encoder with no adapter yet, and both heads.
model = dict(
    type="sam_peft.AdaptedSAM",
    legend=dict(task="objects", classes=["pod"]),
    backbone=dict(type="SAMBackbone", weights="vit_b", adapters=dict()),
    fusion=dict(type="MultiLevelFusion"),
    foreground_head=dict(type="ForegroundHead", fresh=True, loss=dict(type="CombinedLoss")),
    instance_head=dict(
        type="InstanceHead",
        gain=0.25,
        reach=3.5,
        sampler=dict(type="PeakPrompts"),
        suppression=dict(type="MaskSuppression"),
        loss=dict(type="CombinedLoss"),
    ),
    tiling=dict(size=224, overlap=16, region_zooms=(1, 1.4)),
    score_threshold=0.5,
    threshold_range=(0.3, 0.75),
    threshold_prior=0.6,
    second_look=(0.85, 1.3),
    glance=0.8,
    specks=0.5,
    consensus=0.15,
)
