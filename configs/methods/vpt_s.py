_base_ = ["decoder_only.py"]

model = dict(backbone=dict(adapters=dict(vpt=dict(type="VPT", blocks=[0]))))
optim_wrapper = dict(paramwise_cfg=dict(vpt=3e-3))
