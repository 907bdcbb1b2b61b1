_base_ = ["blv_d.py"]

model = dict(backbone=dict(adapters=dict(vpt=dict(blocks=[0]))))
