default_scope = "sam_peft"
custom_imports = dict(imports=["sam_peft.plugin"])

randomness = dict(seed=0)
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="SafeCheckpointHook", by_epoch=False, interval=200, max_keep_ckpts=1),
    visualization=dict(type="OverlayHook"),
)
visualizer = dict(type="sam_peft.OverlayVisualizer", vis_backends=[dict(type="LocalVisBackend")])
custom_hooks = [dict(type="AdapterHook"), dict(type="ProgressHook")]
log_processor = dict(by_epoch=False, window_size=50)
# A crop with no object gives the instance head no gradient.
find_unused_parameters = True
