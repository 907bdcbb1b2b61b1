# The DSGA paper's recipe (section IV-B) with no adapter. The other methods add theirs to it.
_base_ = ["../_base_/crops.py", "../_base_/runtime.py"]

model = dict(
    type="sam_peft.AdaptedSAM",
    legend=dict(task="objects", classes=["pod"]),
    backbone=dict(type="SAMBackbone", weights="vit_b", adapters=dict(), with_cp=True),
    separate_backbones=True,
    foreground_head=dict(type="ForegroundHead", loss=dict(type="CombinedLoss")),
    instance_head=dict(
        type="InstanceHead",
        sampler=dict(type="GridPrompts", cell=64),
        suppression=dict(type="MaskSuppression", iou=0.75, containment=None),
        loss=dict(type="CombinedLoss"),
        windows=[None],
        prompts=4,
        own_prompts=0,
        spotlight=False,
    ),
    tiling=dict(size=1024, overlap=0, batch=1),
    score_threshold=0.0,
)
train_dataloader = dict(
    batch_size=2,
    sampler=dict(_delete_=True, type="DefaultSampler", shuffle=True),
    dataset=dict(
        scale=dict(_delete_=True, side=1024),
        pipeline=[dict(type="ResizeWhole"), dict(type="PackTargets", focus=None)],
    ),
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=200)
optim_wrapper = dict(
    type="OptimWrapper",
    constructor="RateGroups",
    optimizer=dict(type="AdamW", lr=1.5e-4, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-4),
    paramwise_cfg=dict(lora=1e-3, vpt=1e-3, decoder=3e-4, kernels=3e-4),
)
auto_scale_lr = dict(base_batch_size=2)
param_scheduler = dict(type="WarmCosine", by_epoch=True, warmup=0.1, start_factor=1e-4, floor=1e-6)
default_hooks = dict(checkpoint=dict(by_epoch=True, interval=1), logger=dict(interval=1))
log_processor = dict(by_epoch=True)
