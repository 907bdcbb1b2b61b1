train_cfg = dict(type="IterBasedTrainLoop", max_iters=700)
optim_wrapper = dict(
    type="OptimWrapper",
    constructor="RateGroups",
    optimizer=dict(type="AdamW", lr=1.5e-4, betas=(0.9, 0.99), weight_decay=1e-4, fused=True),
    paramwise_cfg=dict(
        lora=1e-3, decoder=2e-4, fusion=1e-3, kernels=5e-4, detail_kernel=5e-4, spotlight=3e-3
    ),
    clip_grad=dict(max_norm=1.0),
)
auto_scale_lr = dict(base_batch_size=1)
param_scheduler = dict(type="WarmCosine", by_epoch=False)
