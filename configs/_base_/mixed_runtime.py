# For a model of mmseg or mmdet. In their scope, our parts are named with "sam_peft." in front.
custom_imports = dict(imports=["sam_peft.plugin"])

randomness = dict(seed=0)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=800)
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="OptimWrapper",
    constructor="sam_peft.RateGroups",
    optimizer=dict(type="AdamW", lr=5e-4, weight_decay=1e-4),
    paramwise_cfg=dict(dsga=1.5e-4, lora=1e-3),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type="sam_peft.WarmCosine", by_epoch=False)
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(
        type="sam_peft.SafeCheckpointHook", by_epoch=False, interval=200, max_keep_ckpts=1
    ),
)
log_processor = dict(by_epoch=False, window_size=50)
