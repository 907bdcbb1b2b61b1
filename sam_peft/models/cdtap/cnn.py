"""The frozen CNN whose features the prototypes are made of."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet

from sam_peft.errors import UserError
from sam_peft.models.sam.weights import fingerprint, locate, read_tensors
from sam_peft.registry import MODELS, build_part

REPOSITORIES = {"resnet50": "timm/resnet50.a1_in1k", "resnet18": "timm/resnet18.a1_in1k"}


@MODELS.register_module()
class ResNetLevels(nn.Module):
    """A ResNet's first three stages, at strides 4, 8 and 16.

    `weights` is `resnet50`, `resnet18`, or a file in torchvision's names, which sets the depth.
    """

    def __init__(self, weights: str = "resnet50") -> None:
        super().__init__()
        try:
            tensors = read_tensors(locate(weights, REPOSITORIES))
        except UserError as error:
            raise UserError(str(error).replace("--weights", "--cnn-weights")) from error
        block = resnet.Bottleneck if "layer1.0.conv3.weight" in tensors else resnet.BasicBlock
        firsts = [name for name in tensors if name.endswith(".conv1.weight")]
        depths = [sum(name.startswith(f"layer{stage}.") for name in firsts) for stage in (1, 2, 3)]
        with torch.device("meta"):
            self.net = resnet.ResNet(block, [*depths, 1])
        del self.net.layer4, self.net.fc
        used = {k: v.clone() for k, v in tensors.items() if not k.startswith(("layer4.", "fc."))}
        try:
            self.net.load_state_dict(used, assign=True)
        except RuntimeError as error:
            raise UserError(f"{weights}: not a ResNet's weights in torchvision's names.") from error
        self.net.float().to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        net = self.net
        low = net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(pixels)))))
        middle = net.layer2(low)
        return low, middle, net.layer3(middle)


class FrozenCNN(nn.Module):
    """Any registered part that loads its weights when built and gives maps, finest first."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.net = build_part(config).requires_grad_(False).eval()
        self.source = config.get("weights", config["type"])
        self.channels = [level.shape[1] for level in self(torch.zeros(1, 3, 32, 32))]

    def train(self, mode: bool = True) -> "FrozenCNN":
        return super().train(False)

    def forward(self, pixels: Tensor) -> Sequence[Tensor]:
        return self.net(pixels.contiguous(memory_format=torch.channels_last))


def _rows(level: Tensor) -> Tensor:
    """(B, h, w, C) square roots, which tame the rare, large responses."""
    return level.abs().sqrt_().copysign_(level).movedim(1, 3)


class Whitening(nn.Module):
    """Projects each of a CNN's levels on its `widths` main axes, and evens out their energies.

    A few directions hold most of a CNN's energy, and say little about any one class. Each axis is
    left with the square root of its energy: whitening in full fits a single shot too closely.
    """

    cnn_identity: Tensor
    axes: Tensor

    def __init__(self, cnn: FrozenCNN, widths: Sequence[int]) -> None:
        super().__init__()
        self.source, self.channels = cnn.source, cnn.channels
        self.widths = [min(pair) for pair in zip(widths, self.channels, strict=True)]
        digest = bytes.fromhex(fingerprint(dict(cnn.named_parameters())))
        self.register_buffer("cnn_identity", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_buffer("axes", torch.zeros(max(self.widths), sum(self.channels)))

    @property
    def fitted(self) -> bool:
        return bool(self.axes.any())

    def _level_axes(self) -> list[Tensor]:
        parts = self.axes.split(self.channels, 1)
        return [part[:width] for part, width in zip(parts, self.widths, strict=True)]

    def fit(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Find the axes from the levels of some images. No label is used."""
        moments = [torch.zeros(channels, channels) for channels in self.channels]
        seen = 0
        for levels in batches:
            seen += 1
            for moment, level in zip(moments, levels, strict=True):
                rows = _rows(level).flatten(0, 2).float()
                with torch.autocast(rows.device.type, enabled=False):
                    moment += (rows.T @ rows / len(rows)).cpu()
        for moment, axes in zip(moments, self._level_axes(), strict=True):
            energies, vectors = torch.linalg.eigh(moment.double() / seen)
            energies, vectors = energies[-len(axes) :], vectors[:, -len(axes) :]
            energies = energies + energies[0].abs() + 1e-6 * energies[-1] + 1e-12
            axes.copy_((vectors / (energies * energies.median()) ** 0.25).T)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """(B, channels, h, w) to (B, width, h, w), for each level."""
        pairs = zip(levels, self._level_axes(), strict=True)
        return [F.linear(_rows(level), axes).movedim(3, 1) for level, axes in pairs]

    def _load_from_state_dict(self, state: dict, prefix: str, *arguments: Any) -> None:
        if not torch.equal(state[f"{prefix}cnn_identity"].cpu(), self.cnn_identity.cpu()):
            raise UserError(
                f"{self.source}: not the CNN weights that this adapter was trained on. "
                "Give those with --cnn-weights."
            )
        super()._load_from_state_dict(state, prefix, *arguments)
