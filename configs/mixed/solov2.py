# SAM's encoder with DSGA and LoRA, under mmdet's SOLOv2 head, which needs no compiled op.
_base_ = ["../_base_/mixed_runtime.py"]
default_scope = "mmdet"

model = dict(
    type="SOLOv2",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_mask=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="sam_peft.SAMPyramid",
        weights="vit_b",
        adapters=dict(dsga=dict(type="DSGA"), lora=dict(type="LoRA")),
        out_channels=128,
    ),
    neck=dict(type="FPN", in_channels=[128] * 4, out_channels=128, num_outs=5),
    mask_head=dict(
        type="SOLOV2Head",
        num_classes=1,
        in_channels=128,
        feat_channels=128,
        stacked_convs=2,
        strides=[8, 8, 16, 32, 32],
        scale_ranges=((1, 56), (28, 112), (56, 224), (112, 448), (224, 896)),
        num_grids=[40, 36, 24, 16, 12],
        mask_feature_head=dict(
            feat_channels=64,
            start_level=0,
            end_level=3,
            out_channels=64,
            norm_cfg=dict(type="GN", num_groups=32),
        ),
        loss_mask=dict(type="DiceLoss", loss_weight=3.0),
        loss_cls=dict(type="sam_peft.OneHot", loss=dict(type="mmdet.FocalLoss")),
    ),
    test_cfg=dict(
        nms_pre=1000,
        score_thr=0.1,
        mask_thr=0.5,
        filter_thr=0.05,
        kernel="gaussian",
        sigma=2.0,
        max_per_img=300,
    ),
)

# SOLO's grid spans the image, so it trains and predicts on whole images of one size.
data = dict(type="sam_peft.FewShotDataset", data_root=None, task="objects", background=False)
train_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="sam_peft.DrawSampler"),
    dataset=dict(
        **data,
        split="train",
        scale=dict(side=448),
        pipeline=[
            dict(type="sam_peft.RandomCrop", size=448),
            dict(type="sam_peft.RandomColour"),
            dict(type="sam_peft.LoadObjects"),
            dict(type="PackDetInputs", meta_keys=("img_shape",)),
        ],
    ),
)
auto_scale_lr = dict(base_batch_size=1)
test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="sam_peft"),
    dict(type="Resize", scale=(448, 448)),
    dict(type="sam_peft.LoadObjects", dense=False),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances"),
    ),
]
test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(**data, split="test", pipeline=test_pipeline),
)
test_evaluator = dict(type="CocoMetric", metric="segm")
visualizer = dict(type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
default_hooks = dict(visualization=dict(type="DetVisualizationHook"))
# At a higher rate the masks all go empty, where the Dice loss has no gradient.
optim_wrapper = dict(optimizer=dict(lr=1e-4))
