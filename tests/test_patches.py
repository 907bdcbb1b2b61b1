import pytest
import torch
from mmengine.config import Config
from mmengine.utils.dl_utils import collect_env, mmcv_full_available

from sam_peft.errors import UserError
from sam_peft.patches import config_folder


def inherit(folder, base):
    (folder / "own.py").write_text(f"_base_ = [{base!r}]\n")
    return Config.fromfile(folder / "own.py")


def test_ops_import_without_being_compiled_and_say_so_when_called():
    from mmcv.ops import get_compiler_version, nms

    assert collect_env() and isinstance(get_compiler_version(), str)
    if not mmcv_full_available():
        with pytest.raises(UserError, match="compiled op nms"):
            nms(torch.tensor([[0.0, 0, 4, 4]]), torch.ones(1), 0.5)


@pytest.mark.parametrize("name", ["dsga_lora.py", "paper/bdl.py", "mixed/solov2.py"])
def test_a_config_elsewhere_inherits_ours(tmp_path, name):
    shipped = Config.fromfile(config_folder() / name)
    assert inherit(tmp_path, f"sam_peft::{name}").to_dict() == shipped.to_dict()


def test_a_config_inherits_mmsegs_with_its_scope(tmp_path):
    model = inherit(tmp_path, "mmseg::_base_/models/upernet_r50.py").model
    assert (model.decode_head.type, model._scope_) == ("UPerHead", "mmseg")


def test_an_unknown_package_is_named(tmp_path):
    with pytest.raises(UserError, match="numpy::"):
        inherit(tmp_path, "numpy::a/b.py")
