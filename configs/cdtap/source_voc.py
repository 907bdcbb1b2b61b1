# Episodic training on a many-class source domain: PASCAL VOC, or the folder that --data names.
# The model sees no target image, so a test on a target (--data again) takes all as queries.
_base_ = ["benchmark.py"]

train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        data_root="data/voc", shots=None, views=None, ways=1, support_views=1, scale=dict(side=224)
    ),
)
test_dataloader = dict(dataset=dict(data_root="data/isic", all_queries=True))
train_cfg = dict(max_iters=20000)
auto_scale_lr = dict(base_batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
