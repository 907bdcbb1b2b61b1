_base_ = ["_base_/adapted_sam.py", "_base_/crops.py", "_base_/schedule.py", "_base_/runtime.py"]

model = dict(backbone=dict(adapters=dict(dsga=dict(type="DSGA"), lora=dict(type="LoRA"))))
