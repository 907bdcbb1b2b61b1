"""Makes the adapter file of format 1 that the tests keep, and the tiny SAM that it sits on.

The kept file stands for users' files, so it is never made again once format 1 is released:

    python tests/engine/format_1.py adapter
    python tests/engine/format_1.py weights FILE
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save_file
from segment_anything import modeling

ADAPTER = Path(__file__).with_name("format_1.safetensors")
SCORES = ADAPTER.with_suffix(".json")


def write_weights(path):
    """The same values under any release of torch and numpy: `RandomState`'s stream is frozen."""
    with torch.device("meta"):
        sam = modeling.Sam(
            modeling.ImageEncoderViT(
                embed_dim=16,
                depth=2,
                num_heads=2,
                out_chans=32,
                use_rel_pos=True,
                window_size=14,
                global_attn_indexes=(1,),
            ),
            modeling.PromptEncoder(32, (64, 64), (1024, 1024), 16),
            modeling.MaskDecoder(
                transformer_dim=32,
                transformer=modeling.TwoWayTransformer(2, 32, 8, 16),
                iou_head_hidden_dim=16,
            ),
        )
    random, tensors = np.random.RandomState(1), {}
    for name, tensor in sorted(sam.state_dict().items()):
        values = random.uniform(-1, 1, tensor.shape) / np.sqrt(tensor[0].numel())
        if tensor.ndim == 1:
            values = 0.1 * values + name.endswith("weight")
        tensors[name] = values.astype(np.float32)
    save_file(tensors, path)
    return str(path)


def scene(seed):
    """An RGB image of six discs, and their ids."""
    random, (y, x) = np.random.RandomState(seed), np.mgrid[:224, :224]
    ids = np.zeros((224, 224), np.uint8)
    for number, cell in enumerate(random.permutation(9)[:6], 1):
        row, column = np.array(divmod(cell, 3)) * 72 + 40 + random.randint(-12, 12, 2)
        ids[np.hypot(y - row, x - column) < random.randint(13, 19)] = number
    noise = random.randint(30, 70, (224, 224, 3))
    return np.where(ids[..., None], (230, 200, 60), noise).astype(np.uint8), ids


def write_adapter_file(folder):
    import sam_peft
    from sam_peft.engine.adapter_file import build_model, read_adapter, write_adapter
    from sam_peft.engine.configs import DEFAULT_CONFIG, Options
    from sam_peft.engine.training import train

    for seed in 1, 2, 3:
        for kind, pixels in zip(("images", "masks"), scene(seed), strict=True):
            (folder / "discs" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / "discs" / kind / f"{seed}.png")
    weights = write_weights(folder / "sam.safetensors")
    settings = {"train_cfg.max_iters": 500, "optim_wrapper.paramwise_cfg.decoder": 5e-3}
    settings |= {"model.precision": "float32", "quiet": True}
    options = Options(
        folder / "run", folder / "discs", task="objects", weights=weights, cfg_options=settings
    )
    train(DEFAULT_CONFIG, options)

    adapter = read_adapter(folder / "run")
    model = build_model(adapter)
    adapter.config["backbone"]["weights"] = "sam.safetensors"
    write_adapter(ADAPTER, model, adapter.config, run=adapter.run)
    scores = sam_peft.load(ADAPTER, weights, "cpu")(scene(0)[0]).scores
    SCORES.write_text(json.dumps([round(float(score), 4) for score in scores]) + "\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["weights", path]:
            write_weights(path)
        case ["adapter"]:
            with tempfile.TemporaryDirectory() as scratch:
                write_adapter_file(Path(scratch))
        case _:
            sys.exit(__doc__)
