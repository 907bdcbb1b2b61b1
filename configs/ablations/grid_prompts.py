# The DSGA paper's prompts. With no peak height in them scores are higher, as the threshold may be.
_base_ = ["../dsga_lora.py"]

model = dict(
    instance_head=dict(sampler=dict(_delete_=True, type="GridPrompts")), threshold_range=(0.3, 0.9)
)
