"""Changing what labels mean: between objects and regions, and to a trained model's classes."""

from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.class_names import FOREGROUND, numbered_class
from sam_peft.formats.files import fold
from sam_peft.formats.mask import Mask, paint
from sam_peft.formats.records import Data, Instance, Legend, Record


def _changed(data: Data, legend: Legend, change: Callable[[Record], Record]) -> Data:
    splits = {split: list(map(change, records)) for split, records in data.splits.items()}
    return Data(legend, splits, list(data.notes))


def suits_objects(records: list[Record]) -> bool:
    """Whether class masks are mostly background, with five or more parts in a typical image."""
    covered = sum(instance.mask.area for record in records for instance in record.instances)
    if covered >= sum(record.shape[0] * record.shape[1] for record in records) / 2:
        return False
    counts = [sum(shapes.count_parts(i.mask) for i in record.instances) for record in records]
    return median([count for count in counts if count] or [0]) >= 5


def as_objects(data: Data, outlined: Container[Path] = ()) -> Data:
    """Each connected part of a region is an object. `outlined` images have objects already."""

    def change(record: Record) -> Record:
        if record.path in outlined:
            return record
        try:
            found = [replace(i, mask=p) for i in record.instances for p in shapes.parts(i.mask)]
            shapes.check_size(len(found), sum(instance.mask.crop.size for instance in found))
        except UserError as error:
            raise UserError(f"{record.path}: {error}") from error
        return replace(record, instances=found)

    return _changed(data, Legend("objects", data.legend.classes), change)


def as_regions(data: Data) -> Data:
    """One mask a class. Where classes overlap, the smaller shape covers the larger."""
    legend = replace(data.legend, task="regions")
    if not legend.values:
        count = len(legend.classes)
        legend = replace(legend, values=(255,) if count == 1 else tuple(range(1, count + 1)))

    def change(record: Record) -> Record:
        by_size = sorted(record.instances, key=lambda instance: -instance.mask.area)
        masks, labels = [i.mask for i in by_size], [i.label + 1 for i in by_size]
        canvas = paint(masks, labels, record.shape, np.min_scalar_type(len(legend.classes)))
        scores = {instance.label: instance.score for instance in record.instances}
        regions = enumerate(shapes.by_value(canvas, 0, 0, record.shape))
        instances = [Instance(mask, label, scores[label]) for label, mask in regions if mask.area]
        ignore = record.ignore
        if legend.background is None:  # Every pixel has a class, so one without is unlabelled.
            unlabelled = shapes.union([Mask.from_array(canvas == 0), *ignore], record.shape)
            ignore = [unlabelled] if unlabelled.area else []
        return replace(record, instances=instances, ignore=ignore)

    return _changed(data, legend, change)


def _matches(own: Legend, model: Legend) -> list[int | None]:
    """For each class of the data, the model's: by name or, where one has none, by mask value."""
    if len(own.classes) == len(model.classes) == 1:
        return [0]
    by_name = {fold(name): label for label, name in enumerate(model.classes)}
    matches = [by_name.get(fold(name)) for name in own.classes]
    for label, value in enumerate(own.values):
        if matches[label] is None and value in model.values:
            match = model.values.index(value)
            unnamed = {own.classes[label], model.classes[match]} & {
                FOREGROUND,
                numbered_class(value),
            }
            matches[label] = match if unnamed and match not in matches else None
    return matches


def align(data: Data, legend: Legend) -> Data:
    """`data` with a model's task and class numbers. Classes it does not know are left out."""
    own = data.legend
    matches = _matches(own, legend)
    unknown = [name for name, match in zip(own.classes, matches, strict=True) if match is None]
    if unknown and len(unknown) == len(matches):
        raise UserError(
            f"The labels have the classes {', '.join(own.classes)}, but the model knows "
            f"{', '.join(legend.classes)}. Give the labels the model's names."
        )
    # Without a class list, masks read value 0 as background although the model has it as a class.
    lost = legend.background is None and own.values and own.background in legend.values

    def change(record: Record) -> Record:
        instances, ignore = [], list(record.ignore)
        for instance in record.instances:
            if (match := matches[instance.label]) is not None:
                instances.append(replace(instance, label=match))
            elif legend.background is None:
                ignore.append(instance.mask)
        if lost:
            taken = [instance.mask for instance in record.instances] + record.ignore
            rest = Mask.from_array(~np.asarray(shapes.union(taken, record.shape)))
            instances += [Instance(rest, legend.values.index(own.background))] if rest.area else []
        return replace(record, instances=instances, ignore=ignore)

    aligned = _changed(data, legend, change)
    if legend.task != own.task:
        aligned = as_objects(aligned) if legend.task == "objects" else as_regions(aligned)
    for name, match in zip(own.classes, matches, strict=True):
        if match is not None and fold(name) != fold(legend.classes[match]):
            aligned.notes.append(
                f"The class {name} is read as the model's {legend.classes[match]}."
            )
    if unknown:
        aligned.notes.append(f"Left out, as the model has no such class: {', '.join(unknown)}.")
    return replace(aligned, legend=legend)
