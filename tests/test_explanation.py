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


def test_grad_cam_before_a_linear_step_is_the_layers_share_of_the_logit(trained, scene):
    model, image = sam_peft.load(trained, device="cpu").module, scene[0][:224, :224]
    model.working_scale[0] = 1
    heat, tile = grad_cam(model, image), torch.tensor(image).movedim(2, 0)[None]
    with torch.no_grad():
        whole = model.encode_tiles(tile)[0][0, 0]
        layer = model.foreground_head.decoder.mask_decoder.output_upscaling
        layer.register_forward_hook(lambda module, inputs, output: 0 * output)
        share = whole - model.encode_tiles(tile)[0][0, 0]
    np.testing.assert_allclose(heat, share.relu() / share.max().abs(), atol=5e-3)


def test_tokens_line_up_with_the_image(trained, scene):
    image, mask = scene
    tokens = last_tokens(sam_peft.load(trained).module, image)
    shares = cv2.resize(mask.astype(np.float32), tokens.shape[1::-1], None, 0, 0, cv2.INTER_AREA)
    inputs = np.c_[tokens.reshape(shares.size, -1), np.ones(shares.size)]
    unexplained = np.linalg.lstsq(inputs, shares.ravel(), rcond=None)[1].item()
    assert unexplained < 0.2 * shares.var() * shares.size


def test_two_models_side_by_side(trained, discs, tmp_path):
    pytest.importorskip("sklearn")
    models = [str(trained), str(trained / "adapter.safetensors")]
    command = ["explain", *models, "--data", str(discs), "--images", "1", "--out"]
    assert main([*command, str(tmp_path)]) == 0
    for name, columns in ("grad_cam", 3), ("tsne", 2):
        h, w, _ = cv2.imread(str(tmp_path / f"{name}.png")).shape
        assert w > 0.9 * columns * h
    assert main([*command, str(discs / "test")]) == 1
