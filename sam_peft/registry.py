"""The plugin's scope: `sam_peft.NAME` finds a part from any OpenMMLab config."""

from typing import Any

import mmengine.registry as root
from mmengine.registry import Registry

SCOPE = "sam_peft"


def _child(parent: Registry) -> Registry:
    return Registry(parent.name, parent=parent, scope=SCOPE, locations=["sam_peft.plugin"])


MODELS = _child(root.MODELS)
DATASETS = _child(root.DATASETS)
DATA_SAMPLERS = _child(root.DATA_SAMPLERS)
TRANSFORMS = _child(root.TRANSFORMS)
METRICS = _child(root.METRICS)
EVALUATOR = _child(root.EVALUATOR)
HOOKS = _child(root.HOOKS)
LOOPS = _child(root.LOOPS)
RUNNERS = _child(root.RUNNERS)
MODEL_WRAPPERS = _child(root.MODEL_WRAPPERS)
OPTIMIZERS = _child(root.OPTIMIZERS)
OPTIM_WRAPPERS = _child(root.OPTIM_WRAPPERS)
OPTIM_WRAPPER_CONSTRUCTORS = _child(root.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = _child(root.PARAM_SCHEDULERS)
LOG_PROCESSORS = _child(root.LOG_PROCESSORS)
VISUALIZERS = _child(root.VISUALIZERS)
VISBACKENDS = _child(root.VISBACKENDS)


def build_part(config: dict[str, Any], **arguments: Any) -> Any:
    """Build a model part in this scope, whichever scope the surrounding config runs in."""
    return MODELS.build({"_scope_": SCOPE, **arguments, **config})
