_base_ = ["decoder_only.py"]

model = dict(foreground_head=dict(trainable=False), instance_head=dict(trainable=False))
train_cfg = dict(type="NoTrainingLoop")
param_scheduler = None
must_learn = False
