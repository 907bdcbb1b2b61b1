# The data is what `tools/prepare_benchmark.py fss DOWNLOAD data/fss` writes.
_base_ = ["benchmark.py"]

train_dataloader = dict(dataset=dict(data_root="data/fss", views=None, ways=1, support_views=1))
test_dataloader = dict(dataset=dict(data_root="data/fss", episodes=2400))
train_cfg = dict(max_iters=10000)
