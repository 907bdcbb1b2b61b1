# Augmented 224 px crops at the working scale. With no data_root, the drawn sample is used.
train_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DrawSampler"),
    dataset=dict(
        type="FewShotDataset",
        data_root=None,
        split="train",
        scale=dict(crop=224, object_size=28),
        pipeline=[
            dict(
                type="Mosaic",
                pipeline=[
                    dict(type="RandomCrop", size=224, near_object=0.55, sliver=0.15),
                    dict(type="PasteObjects"),
                    dict(
                        type="RandomColour",
                        brightness=1.25,
                        gamma=1.3,
                        saturation=1.45,
                        balance=1.08,
                        hue=15,
                        blur=0.1,
                    ),
                ],
            ),
            dict(type="PackTargets"),
        ],
    ),
)
# mmseg's and mmdet's inferencers put their own loader in the first step's place.
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="sam_peft.PackImage")]
test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False, round_up=False),
    dataset=dict(
        type="sam_peft.FewShotDataset",
        data_root=None,
        split="test",
        pipeline=test_pipeline,
    ),
)
test_evaluator = [
    dict(type="ForegroundMetric"),
    dict(type="RegionMetric"),
    dict(type="ObjectMetric"),
    dict(type="CountMetric"),
]
test_cfg = dict(type="TestLoop")
