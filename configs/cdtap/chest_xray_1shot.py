# The data is what `tools/prepare_benchmark.py chest_xray DOWNLOAD data/chest_xray` writes.
_base_ = ["benchmark.py"]

train_dataloader = dict(dataset=dict(data_root="data/chest_xray"))
test_dataloader = dict(dataset=dict(data_root="data/chest_xray"))
