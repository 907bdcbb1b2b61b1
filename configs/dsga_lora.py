_base_ = ["_base_/adapted_sam.py", "_base_/crops.py", "_base_/schedule.py", "_base_/runtime.py"]

model = dict(backbone=dict(adapters=dict(dsga=dict(type="DSGA"), lora=dict(type="LoRA"))))
train_dataloader = dict(dataset=dict(scale=dict(fine_size=48, standard_errors=2.5, small_size=20)))
