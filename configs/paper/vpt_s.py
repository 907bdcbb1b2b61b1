_base_ = ["decoder_only.py"]

model = dict(backbone=dict(adapters=dict(vpt=dict(type="VPT", grid=64, blocks=[0]))))
