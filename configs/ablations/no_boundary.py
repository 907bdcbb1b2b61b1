_base_ = ["../dsga_lora.py"]

model = dict(foreground_head=dict(loss=dict(boundary=0)), instance_head=dict(loss=dict(boundary=0)))
