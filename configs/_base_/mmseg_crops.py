# A labelled folder for a model of mmseg: 224 px crops of images that are resized to 448 px.
default_scope = "mmseg"

model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size_divisor=32,
    ),
    train_cfg=dict(),
    test_cfg=dict(mode="slide", crop_size=(224, 224), stride=(112, 112)),
)
train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    sampler=dict(type="sam_peft.DrawSampler"),
    dataset=dict(
        type="sam_peft.FewShotDataset",
        data_root=None,
        split="train",
        scale=dict(side=448),
        pipeline=[
            dict(type="sam_peft.RandomCrop", size=224),
            dict(type="sam_peft.RandomColour"),
            dict(type="sam_peft.LoadClassMap"),
            dict(type="PackSegInputs"),
        ],
    ),
)
auto_scale_lr = dict(base_batch_size=2)
test_pipeline = [
    dict(type="sam_peft.LoadImage"),
    dict(type="Resize", scale=(448, 448)),
    dict(type="sam_peft.LoadClassMap"),
    dict(type="PackSegInputs"),
]
test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="sam_peft.FewShotDataset", data_root=None, split="test", pipeline=test_pipeline
    ),
)
test_evaluator = dict(type="IoUMetric")
visualizer = dict(type="SegLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
