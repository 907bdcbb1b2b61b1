import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data() -> Path:
    if "SAM_PEFT_DATA" not in os.environ:
        pytest.skip("SAM_PEFT_DATA does not name a folder of real labelled images")
    return Path(os.environ["SAM_PEFT_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_sam(tmp_path_factory) -> str:
    """A weights file of a random SAM with four narrow blocks, in Meta's format."""
    import torch
    from segment_anything.modeling import (
        ImageEncoderViT,
        MaskDecoder,
        PromptEncoder,
        Sam,
        TwoWayTransformer,
    )

    torch.manual_seed(0)
    encoder = ImageEncoderViT(
        embed_dim=32,
        depth=4,
        num_heads=2,
        out_chans=64,
        use_rel_pos=True,
        window_size=14,
        global_attn_indexes=(1, 3),
    )
    for name, parameter in encoder.named_parameters():
        if "pos" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    decoder = MaskDecoder(transformer_dim=64, transformer=TwoWayTransformer(2, 64, 8, 64))
    sam = Sam(encoder, PromptEncoder(64, (64, 64), (1024, 1024), 16), decoder)
    path = tmp_path_factory.mktemp("weights") / "tiny.pth"
    torch.save(sam.state_dict(), path)
    return str(path)


@pytest.fixture(scope="session")
def discs(tmp_path_factory) -> Path:
    """Bright discs on a dark ground, which even the tiny SAM learns: COCO in train/ and test/."""
    import cv2
    import numpy as np

    from sam_peft.formats.coco import write_coco
    from sam_peft.formats.mask import Mask
    from sam_peft.formats.records import Instance, Legend, Record

    root, rng, shape = tmp_path_factory.mktemp("discs"), np.random.default_rng(0), (240, 320)
    for split in "train", "test":
        (root / split).mkdir()
        records = []
        for index in range(3):
            image = rng.integers(30, 70, (*shape, 3), dtype=np.uint8)
            name = f"{split}{index}.png"
            records.append(Record(root / split / name, name, shape))
            for cell in rng.permutation(12)[: 5 + index]:
                centre = np.array(divmod(cell, 3)) * 80 + 40 + rng.integers(-15, 15, 2)
                disc = cv2.circle(np.zeros(shape, np.uint8), centre, rng.integers(13, 19), 1, -1)
                image[disc > 0] = 60, 200, 230
                records[-1].instances.append(Instance(Mask.from_array(disc)))
            cv2.imwrite(str(records[-1].path), image)
        write_coco(root / split / "annotations.json", Legend("objects", ("disc",)), records)
    return root


@pytest.fixture(scope="session")
def trained(tiny_sam, discs, tmp_path_factory) -> Path:
    """The work folder of the default recipe, shortened, on `discs` with the tiny SAM."""
    from sam_peft.engine.configs import DEFAULT_CONFIG, Options
    from sam_peft.engine.training import train

    folder = tmp_path_factory.mktemp("trained")
    rates = {"decoder": 3e-3, "fusion": 1e-2, "kernels": 1e-2, "detail_kernel": 1e-2}
    quick = {
        "train_cfg.max_iters": 150,
        "optim_wrapper.paramwise_cfg": rates | {"spotlight": 0.1},
        "train_dataloader.dataset.pipeline": [{"type": "RandomCrop"}, {"type": "PackTargets"}],
        "model.precision": "float32",
    }
    train(DEFAULT_CONFIG, Options(folder, discs, weights=tiny_sam, cfg_options=quick))
    return folder


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory) -> str:
    """A weights file of a random ResNet with one block a stage: pass it as `model.cnn.weights`."""
    import torch
    from torchvision.models.resnet import BasicBlock, ResNet

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet.pth"
    torch.save(ResNet(BasicBlock, [1, 1, 1, 1]).state_dict(), path)
    return str(path)


@pytest.fixture(scope="session")
def fields(tmp_path_factory) -> Path:
    """Maps of three coloured kinds of land with no background: masks in train/ and test/."""
    import cv2
    import numpy as np

    root, rng = tmp_path_factory.mktemp("fields"), np.random.default_rng(0)
    colours = np.array([(40, 170, 40), (40, 60, 200), (200, 110, 40)])
    (root / "classes.txt").write_text("grass\nsoil\nwater\n")
    for split, count in ("train", 4), ("test", 3):
        for index in range(count):
            mask = rng.permutation([0, 1, 2, index % 3]).reshape(2, 2).repeat(48, 0).repeat(48, 1)
            image = colours[mask] + rng.integers(-30, 30, (96, 96, 3))
            for kind, pixels in ("images", image), ("masks", mask):
                path = root / split / kind / f"{split}{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(path), pixels.astype(np.uint8))
    return root
