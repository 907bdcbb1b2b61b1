# Each image is one view: itself, resized to a tile.
_base_ = ["../cdtap.py"]

train_dataloader = dict(
    dataset=dict(views=1, redraws=0, scale=dict(side=224), pipeline=[dict(type="ResizeWhole")])
)
