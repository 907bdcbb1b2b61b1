# The chickpea photos are not public: without --data this trains on the drawn, synthetic pods.
_base_ = ["dsga_lora.py"]

train_dataloader = dict(dataset=dict(max_shots=10))
