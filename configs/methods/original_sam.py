# Nothing is trained: grid prompts on SAM's unprompted mask. The labels give the working scale.
_base_ = ["decoder_only.py"]

model = dict(
    fusion=None,
    threshold_range=None,
    consensus=0,
    specks=0,
    foreground_head=dict(trainable=False, fresh=False),
    instance_head=dict(
        trainable=False, spotlight=False, sampler=dict(_delete_=True, type="GridPrompts")
    ),
)
train_cfg = dict(type="NoTrainingLoop")
param_scheduler = None
must_learn = False
