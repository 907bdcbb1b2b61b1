"""Every change that the plugin makes to the libraries underneath, each with its reason."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE

from sam_peft.errors import UserError
from sam_peft.registry import SCOPE


class _NoCompiledOps(ModuleType):
    """Stands for `mmcv._ext`, without which most of mmseg and mmdet cannot even be imported."""

    def __init__(self) -> None:
        super().__init__("mmcv._ext")
        # A spec without a loader is what MMEngine and MMCV read as "no compiled ops".
        self.__spec__ = ModuleSpec(self.__name__, None)

    def get_compiler_version(self) -> str:
        return "not compiled"

    get_compiling_cuda_version = get_compiler_version

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
            raise UserError(
                f"This model calls MMCV's compiled op {name}, which mmcv-lite lacks. "
                "Install the full mmcv in its place."
            )

        return refuse


def config_folder(package: str = SCOPE) -> Path:
    """A package's shipped configs: inside it where it is installed, or beside it in a checkout."""
    spec = find_spec(package) if package in MODULE2PACKAGE else None
    if spec is None or spec.origin is None:
        raise UserError(f"{package}:: in a config's _base_ is not an installed OpenMMLab package.")
    folder = Path(spec.origin).parent
    installed = folder / ".mim" / "configs"
    return installed if installed.is_dir() else folder.parent / "configs"


def _base_config(base: str, filename: str) -> tuple[str, str | None]:
    """The path and scope of a `_base_` entry.

    MMEngine's own look-up of `PACKAGE::PATH` needs `pkg_resources`, which setuptools has dropped,
    and finds neither a checkout's configs nor those outside a subfolder.
    """
    package, separator, path = base.partition("::")
    if not separator:
        return str(Path(filename).parent / base), None
    # Our configs name their own scope, which is mmseg's or mmdet's in the mixed ones.
    return str(config_folder(package) / path), None if package == SCOPE else package


if "mmcv._ext" not in sys.modules and find_spec("mmcv._ext") is None:
    sys.modules["mmcv._ext"] = _NoCompiledOps()
MODULE2PACKAGE[SCOPE] = SCOPE
Config._get_cfg_path = staticmethod(_base_config)  # type: ignore[method-assign, assignment]
