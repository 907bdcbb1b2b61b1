import re
import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent


class BuildWithConfigs(build_py):
    """Ships the configs where OpenMMLab's tools look for them: in the package's `.mim`."""

    def run(self):
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "sam_peft", ".mim")
            skip = shutil.ignore_patterns("__pycache__")
            shutil.rmtree(target, ignore_errors=True)
            for name in "configs", "tools":
                shutil.copytree(HERE / name, target / name, ignore=skip)
            shutil.copy(HERE / "model-index.yml", target)


setup(
    name="sam_peft",
    version=re.search(r'__version__ = "(.+)"', (HERE / "sam_peft/__init__.py").read_text())[1],
    description="Adapt the Segment Anything Model from a few labelled images, in minutes on a CPU",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["sam_peft*"]),
    package_data={"sam_peft.visualization": ["templates/*"]},
    python_requires=">=3.10",
    classifiers=[f"Programming Language :: Python :: 3.{minor}" for minor in range(10, 14)],
    install_requires=[
        "torch>=2.7",
        "torchvision>=0.22",
        "mmengine>=0.10.7,<0.11",
        "setuptools",  # MMEngine imports distutils, which only this provides from Python 3.12 on
        "mmcv-lite==2.1.0",
        "mmsegmentation==1.2.2",
        "mmdet==3.3.0",
        "ftfy",  # mmsegmentation imports this and regex without declaring them
        "regex",
        "segment-anything==1.0",
        "huggingface_hub",
        "safetensors",
        "numpy",
        "scipy>=1.11",
        "pycocotools",
        "Pillow",
        "tifffile",
        "imagecodecs",  # with which tifffile reads LZW and the other compressions
        "Jinja2",
        "matplotlib",
        "rich",
        "shapely>=2",
        "filelock",
        "PyYAML",
    ],
    extras_require={
        "analysis": ["scikit-learn"],
        "onnx": ["onnx", "onnxruntime", "onnxscript"],
        "test": ["build", "pytest", "pytest-xdist", "scikit-image", "ruff", "mypy", "tensorboard"],
    },
    entry_points={"console_scripts": ["sam-peft=sam_peft.cli:main"]},
    cmdclass={"build_py": BuildWithConfigs},
)
