import pytest
import torch
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.resnet import Bottleneck, ResNet

from sam_peft.errors import UserError
from sam_peft.models.cdtap.cnn import FrozenCNN, ResNetLevels, Whitening


def test_the_levels_are_torchvision_s(tmp_path):
    torch.manual_seed(0)
    stock, pixels = ResNet(Bottleneck, [1, 2, 1, 1]).eval(), torch.randn(1, 3, 32, 48)
    stock.bn1.running_mean.normal_()
    torch.save(stock.state_dict(), tmp_path / "net.pth")
    expected = create_feature_extractor(stock, ["layer1", "layer2", "layer3"])(pixels)
    levels = ResNetLevels(str(tmp_path / "net.pth")).eval()(pixels)
    assert_close(list(levels), list(expected.values()), atol=1e-4, rtol=1e-4)


def test_wrong_weights_are_refused(tiny_sam, tmp_path):
    with pytest.raises(UserError, match="not a ResNet's weights"):
        ResNetLevels(tiny_sam)
    with pytest.raises(UserError, match="--cnn-weights FILE"):
        ResNetLevels(str(tmp_path / "absent.pth"))


def test_whitened_channels_are_uncorrelated_and_more_even(tiny_resnet):
    torch.manual_seed(0)
    cnn = FrozenCNN({"type": "ResNetLevels", "weights": tiny_resnet}).train()
    whitening = Whitening(cnn, (8, 8, 8))
    pixels = torch.randn(4, 3, 64, 64)
    whitening.fit(map(cnn, pixels.split(2)))
    assert not cnn.net.training
    for level, raw in zip(whitening(cnn(pixels)), cnn(pixels), strict=True):
        rows = level.movedim(1, 3).flatten(0, 2)
        moment = rows.T @ rows / len(rows)
        assert_close(moment, moment.diag().diag(), atol=1e-3, rtol=0)
        energies = torch.linalg.svdvals(raw.sqrt().movedim(1, 3).flatten(0, 2)).square()
        spread = moment.diag().max() / moment.diag().min()
        assert spread.item() == pytest.approx(
            (2 * energies[0] / energies[7]).item() ** 0.5, rel=0.02
        )
