# The data is what `tools/prepare_benchmark.py isic DOWNLOAD data/isic` writes.
_base_ = ["benchmark.py"]

train_dataloader = dict(dataset=dict(data_root="data/isic"))
test_dataloader = dict(dataset=dict(data_root="data/isic"))
