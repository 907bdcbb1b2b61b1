"""Registers every part. Configs name this module in `custom_imports`."""

# ruff: noqa: F401

from sam_peft import patches
from sam_peft.datasets import (
    annotations,
    colour,
    crops,
    episodes,
    few_shot,
    mosaic,
    packing,
    pasting,
    protocol,
)
from sam_peft.engine import adapter_file, checkpoints, hooks, loops, optimizer
from sam_peft.evaluation import counting, foreground, objects, regions, scoring
from sam_peft.models.adapters import bottleneck, dsga, lora, vpt
from sam_peft.models.cdtap import auto_prompt, cnn
from sam_peft.models.heads import foreground as foreground_head
from sam_peft.models.heads import fusion, instance, prompts, suppression
from sam_peft.models.losses import combined, decode, one_hot
from sam_peft.models.sam import encoder, pyramid
from sam_peft.models.segmentors import adapted_sam, preprocessor, tavp
from sam_peft.visualization import visualizer
