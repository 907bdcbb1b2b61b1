# The paper's setting: whole images at 1024 px, each view new. It is meant for a GPU.
_base_ = ["benchmark.py"]

model = dict(tiling=dict(size=1024, overlap=0, batch=1, region_zooms=(1,)), positions=4096)
train_dataloader = dict(
    dataset=dict(
        views=None,
        ways=1,
        support_views=1,
        scale=dict(crop=1024, side=1024),
        pipeline=[dict(type="RandomCrop", size=1024), dict(type="RandomColour")],
    ),
)
