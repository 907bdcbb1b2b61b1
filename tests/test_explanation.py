import cv2
import numpy as np
import pytest
import torch

import sam_peft
from sam_peft.cli import main
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image
from sam_peft.inference.attribution import grad_cam, last_tokens


@pytest.fixture
def scene(discs):
    record = read_data(discs).splits["test"][0]
    return read_image(record.path), np.any([one.mask for one in record.instances], 0)


def test_grad_cam_of_a_linear_last_layer_is_its_positive_logit(trained, scene):
    model, image = sam_peft.load(trained, device="cpu").module, scene[0][:224, :224]
    model.fusion, model.working_scale[0] = None, 1
    with torch.no_grad():
        logits = model.encode_tiles(torch.tensor(image).movedim(2, 0)[None])[0][0, 0]
    expected = logits.relu() / logits.max()
    np.testing.assert_allclose(grad_cam(model, image), expected, atol=2e-3)


def test_tokens_line_up_with_their_share_of_the_mask(trained, scene):
    image, mask = scene
    tokens, shares = last_tokens(sam_peft.load(trained).module, image, mask.astype(np.float32))
    assert shares.mean() == pytest.approx(mask.mean(), rel=0.1)
    fit = np.linalg.lstsq(np.c_[tokens, np.ones(len(tokens))], shares[:, 0])
    assert fit[1].item() < 0.2 * shares.var() * len(shares)


def test_two_models_side_by_side(trained, discs, tmp_path):
    pytest.importorskip("sklearn")
    models = [str(trained), str(trained / "adapter.safetensors")]
    command = ["explain", *models, "--data", str(discs), "--images", "1", "--out"]
    assert main([*command, str(tmp_path)]) == 0
    for name, columns in ("grad_cam", 3), ("tsne", 2):
        h, w, _ = cv2.imread(str(tmp_path / f"{name}.png")).shape
        assert w > 0.9 * columns * h
    assert main([*command, str(discs / "test")]) == 1
