# The data is what `tools/prepare_benchmark.py deepglobe DOWNLOAD data/deepglobe` writes.
_base_ = ["benchmark.py"]

train_dataloader = dict(dataset=dict(data_root="data/deepglobe"))
test_dataloader = dict(dataset=dict(data_root="data/deepglobe"))
