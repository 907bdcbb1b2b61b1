_base_ = ["fss_1shot.py"]

train_dataloader = dict(dataset=dict(shots=5))
test_dataloader = dict(dataset=dict(shots=5))
