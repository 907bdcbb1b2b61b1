"""Imports follow the flow of the data, as docs/architecture.md draws it."""

import ast
from pathlib import Path

import pytest

import sam_peft

ROOT = Path(sam_peft.__file__).parent
LAYERS = [
    "formats",
    "datasets",
    "models/sam",
    "models/adapters",
    "models/losses",
    "models/heads",
    "models/cdtap",
    "inference",
    "models/segmentors",
    "visualization",
    "evaluation",
    "engine",
    "prediction",
]


def test_every_package_has_its_place():
    packages = {path.parent.relative_to(ROOT).as_posix() for path in ROOT.rglob("__init__.py")}
    assert packages - {".", "models"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_a_later_one(layer):
    later = tuple(
        f"sam_peft.{name.replace('/', '.')}" for name in LAYERS[LAYERS.index(layer) + 1 :]
    )
    upward = [
        f"{path.name}: {node.module}"
        for path in (ROOT / layer).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(later)
    ]
    assert not upward
