# The DSGA paper's prompts. A score with no peak height in it is higher, so the threshold may be.
_base_ = ["../dsga_lora.py"]

model = dict(
    instance_head=dict(sampler=dict(_delete_=True, type="GridPrompts")),
    threshold_range=(0.3, 0.9),
    consensus=0,
)
