import json


def test_training_learns(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    print(metrics)
    assert metrics["objects/AP50"] > 0.9
