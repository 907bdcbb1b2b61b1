_base_ = ["../dsga_lora.py"]

model = dict(backbone=dict(adapters=dict(dsga=dict(graph=False))))
