"""Finding SAM's weights, and putting them under segment-anything's names."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sam_peft.errors import UserError

REPOSITORIES = {
    "vit_b": "facebook/sam-vit-base",
    "vit_l": "facebook/sam-vit-large",
    "vit_h": "facebook/sam-vit-huge",
}

# From transformers' names, in order. Meta's own names pass through unchanged.
_RENAMES = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"^.*\.positional_embedding$", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    ("upscale_conv1", "output_upscaling.0"),
    ("upscale_layer_norm", "output_upscaling.1"),
    ("upscale_conv2", "output_upscaling.3"),
    ("layer_norm_final_attn", "norm_final_attn"),
    (r"\.layer_norm(\d)", r".norm\1"),
    (r"(_mlps\.\d|_head)\.layers\.0", r"\1.layers.1"),
    (r"\.proj_in", ".layers.0"),
    (r"\.proj_out", ".layers.2"),
)


def locate(source: str, repositories: Mapping[str, str] = REPOSITORIES) -> Path:
    """The file for a model's name or a path. The network is used only to fill the cache."""
    repository = repositories.get(source, source)
    if repository not in repositories.values():
        if not Path(source).is_file():
            raise UserError(
                f"{source}: no such weights file. Give --weights FILE, "
                f"or one of {', '.join(repositories)}."
            )
        return Path(source)

    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:
        raise UserError(
            f"{repository} is not in the cache and could not be downloaded "
            f"({type(error).__name__}).\nFetch https://huggingface.co/{repository}/resolve/main/"
            "model.safetensors on another machine and give it with --weights FILE."
        ) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or PyTorch file. Nothing in the file is run."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:
        raise UserError(
            f"{path}: not a readable file of weights ({type(error).__name__})."
        ) from error


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A digest of values spread over every tensor."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].flatten()
        digest.update(values[:: len(values) // 61 + 1].numpy().tobytes())
    return digest.hexdigest()[:32]


def meta_name(name: str) -> str:
    """Meta's name for a tensor of transformers' SAM."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


class SAMWeights:
    """SAM's tensors from `source`: `vit_b`, `vit_l`, `vit_h` or a `.safetensors` or `.pth` file."""

    def __init__(self, source: str) -> None:
        self.source = source
        tensors = read_tensors(locate(source))
        if "vision_encoder.pos_embed" in tensors:
            tensors = {meta_name(name): tensor for name, tensor in tensors.items()}
        self.tensors = {name: tensor.float() for name, tensor in tensors.items()}

    def shape(self, name: str) -> torch.Size:
        if name not in self.tensors:
            raise UserError(f"{self.source}: not SAM's weights: it has no {name}.")
        return self.tensors[name].shape

    @property
    def identity(self) -> str:
        """The same for both file formats."""
        return fingerprint(self.tensors)

    def fill(self, module: nn.Module, prefix: str, copy: bool = False) -> None:
        """Give `module` the tensors under `prefix`. All must fit, and none may be left over."""
        state = {
            name.removeprefix(prefix): tensor.clone() if copy else tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise UserError(f"{self.source}: the weights do not fit SAM. {cause}") from error
