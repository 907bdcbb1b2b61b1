import json

import pytest

import sam_peft
from sam_peft.cli import main
from sam_peft.errors import UserError


def test_an_exported_model_predicts_what_torch_does(trained, discs, tmp_path):
    adapter, exported = trained / "adapter.safetensors", tmp_path / "discs.onnx"
    assert main(["export", str(adapter), "--out", str(exported)]) == 0
    models = sam_peft.load(adapter, device="cpu"), sam_peft.load(exported)
    for scale in None, 2.5:  # the second needs the larger window
        ours, theirs = (model(discs / "test" / "test2.png", scale) for model in models)
        assert ours.count == theirs.count > 0
        for mask in ours.masks:
            assert max(mask.overlap(m) / max(mask.area, m.area) for m in theirs.masks) > 0.995

    assert main(["evaluate", str(exported), str(discs), "--out", str(tmp_path / "score")]) == 0
    assert json.loads((tmp_path / "score" / "metrics.json").read_text())["objects/AP50"] > 0.9

    with pytest.raises(UserError, match="second file"):
        sam_peft.load(tmp_path / "discs.instances.onnx")
    (tmp_path / "discs.instances.onnx").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"discs\.instances\.onnx: damaged"):
        sam_peft.load(exported)
