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


@MODELS.register_module()
class WhitenedLevels(nn.Module):
    """A frozen CNN's levels, each projected on its main axes and scaled to equal energy.

    A few directions hold most of a CNN's energy, and say little about any one class. Without them
    in the way, the nearer of two prototypes is what a linear discriminant would choose.

    Args:
        cnn: The config of a part that loads its weights when built, and maps normalised RGB to
            feature maps, finest first.
        widths: The number of axes kept at each level.
    """

    identity: Tensor
    axes: Tensor

    def __init__(self, cnn: dict[str, Any], widths: Sequence[int] = (64, 128, 192)) -> None:
        super().__init__()
        self.cnn = build_part(cnn).requires_grad_(False).eval()
        self.source = cnn.get("weights", cnn["type"])
        self.channels = [level.shape[1] for level in self.cnn(torch.zeros(1, 3, 32, 32))]
        self.widths = [min(pair) for pair in zip(widths, self.channels, strict=True)]
        digest = bytes.fromhex(fingerprint(dict(self.cnn.named_parameters())))
        self.register_buffer("identity", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_buffer("axes", torch.zeros(max(self.widths), sum(self.channels)))

    def train(self, mode: bool = True) -> "WhitenedLevels":
        return super().train(False)

    @property
    def fitted(self) -> bool:
        return bool(self.axes.any())

    def _roots(self, pixels: Tensor) -> list[Tensor]:
        """Square roots, which tame the rare, large responses."""
        levels = self.cnn(pixels.contiguous(memory_format=torch.channels_last))
        return [level.abs().sqrt_().copysign_(level) for level in levels]

    def _level_axes(self) -> list[Tensor]:
        parts = self.axes.split(self.channels, 1)
        return [part[:width] for part, width in zip(parts, self.widths, strict=True)]

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Find the axes from normalised images (B, 3, H, W). No label is used."""
        moments = [torch.zeros(channels, channels) for channels in self.channels]
        seen = 0
        for pixels in batches:
            seen += 1
            for moment, level in zip(moments, self._roots(pixels), strict=True):
                rows = level.movedim(1, 3).flatten(0, 2).float()
                with torch.autocast(rows.device.type, enabled=False):
                    moment += (rows.T @ rows / len(rows)).cpu()
        for moment, axes in zip(moments, self._level_axes(), strict=True):
            energies, vectors = torch.linalg.eigh(moment.double() / seen)
            energies, vectors = energies[-len(axes) :], vectors[:, -len(axes) :]
            floor = energies[0].clamp(min=0) + 1e-5 * energies[-1] + 1e-12
            axes.copy_((vectors / (energies + floor).sqrt()).T)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Normalised RGB (B, 3, H, W) to a map (B, width, h, w) for each level."""
        pairs = zip(self._roots(pixels), self._level_axes(), strict=True)
        return [F.linear(level.movedim(1, 3), axes).movedim(3, 1) for level, axes in pairs]

    def _load_from_state_dict(self, state: dict, prefix: str, *arguments: Any) -> None:
        if not torch.equal(state[f"{prefix}identity"].cpu(), self.identity.cpu()):
            raise UserError(
                f"{self.source}: not the CNN weights that this adapter was trained on. "
                "Give those with --cnn-weights."
            )
        super()._load_from_state_dict(state, prefix, *arguments)
