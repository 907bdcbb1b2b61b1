# The cross-domain benchmark's protocol on any folder with train/ and test/, given by --data:
# train on one image of each class, then score 600 one-shot episodes whose queries are of test/.
_base_ = ["cdtap.py"]

train_dataloader = dict(dataset=dict(shots=1, score_held_out=False))
test_dataloader = dict(dataset=dict(type="sam_peft.BenchmarkEpisodes", episodes=600, shots=1))
test_evaluator = [dict(type="EpisodeMetric", size=400)]
