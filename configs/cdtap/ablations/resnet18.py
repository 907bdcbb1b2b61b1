_base_ = ["../cdtap.py"]

model = dict(cnn=dict(weights="resnet18"))
