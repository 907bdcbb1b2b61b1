"""What the values of a set of mask images mean: object ids, classes, background or void."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.class_names import (
    FOREGROUND,
    NAME_FILES,
    Value,
    find_above,
    is_background,
    is_void,
    numbered_class,
    read_class_names,
)
from sam_peft.formats.files import fold, split_of, words
from sam_peft.formats.images import image_shape
from sam_peft.formats.layout import photo_stems
from sam_peft.formats.limits import MAX_CLASS_VALUES
from sam_peft.formats.mask import Mask
from sam_peft.formats.mask_images import VOID, Patch, read_patches
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.records import Legend, Task
from sam_peft.formats.source import IGNORE, UNNAMED, Sheet, Source

_ID_WORDS = {"segmentationobject", "instance", "instances", "inst"}
_CLASS_WORDS = {"segmentationclass", "semantic"}
_BLACK, _WHITE, _VOC_VOID = (0, 0, 0), (255, 255, 255), (224, 224, 192)

Names = list[str] | dict[Value, str]


@dataclass(eq=False)
class _Map:
    source: Source
    sheet: Sheet
    masks: dict[Value, Mask]


@dataclass
class _Set:
    names: Names
    names_file: Path | None
    sources: list[Source]


def pair_masks(source: Source, masks: list[Path], index: ImageIndex, root: Path) -> None:
    """Give each mask its photo. The pixels are read later, for all splits together."""
    for mask in masks:
        with source.checking(mask):
            named = next(filter(None, map(index.by_mask_stem.get, photo_stems(mask))), None)
            where = mask.relative_to(source.path), mask, split_of(mask.parent, root)
            photo = named and index.nearest(named, *where)
            if not photo:
                raise UserError("no image has the name of this mask")
            source.sheet(photo, mask, *image_shape(mask))


def _load(sources: list[Source], names: Names) -> list[_Map]:
    files: list[tuple[Source, Sheet, list[Patch]]] = []
    for source in sources:
        for sheet in source.sheets:
            with source.checking(sheet.label_file):
                patches, soft = read_patches(sheet.label_file)
                files.append((source, sheet, patches))
                if soft:
                    source.remarks["Soft edges cut at half brightness"].append(sheet.label_file)
    # Numbers serve if each has one colour throughout: an optimiser reorders each file's palette.
    pairs = {(patch.number, patch.colour) for _, _, patches in files for patch in patches}
    numbers = [number for number, _ in pairs]
    numbered = None not in numbers and len(set(numbers)) == len(numbers)
    numbered &= (0, _BLACK) in pairs or all(colour != _BLACK for _, colour in pairs)
    numbered &= not any(isinstance(value, tuple) for value in names)
    maps = []
    for source, sheet, patches in files:
        groups: dict[Value, list[Mask]] = {}
        for patch in patches:
            value = patch.number if numbered and patch.number is not None else patch.colour
            groups.setdefault(value, []).append(patch.mask)
        masks = {value: shapes.union(group, sheet.frame) for value, group in groups.items()}
        maps.append(_Map(source, sheet, masks))
    return maps


def _areas(maps: list[_Map]) -> Counter[Value]:
    areas: Counter[Value] = Counter()
    for item in maps:
        areas.update({value: mask.area for value, mask in item.masks.items()})
    return areas


def _background(areas: Counter[Value]) -> Value | None:
    return next((value for value in (0, _BLACK, _WHITE) if value in areas), None)


def _void(maps: list[_Map]) -> set[Value]:
    """255 is void beside small numbers. It is a class in 0/255 and in 0/128/255."""
    values = {value for item in maps for value in item.masks}
    numbers = {value for value in values if isinstance(value, int)} - {0, VOID}
    mixed = numbers != {1} or any({1, VOID} <= item.masks.keys() for item in maps)
    void: set[Value] = {value for value in numbers if isinstance(value, int) and value < 0}
    return void | {_VOC_VOID} | ({VOID} if numbers and max(numbers) < 60 and mixed else set())


def _binary(maps: list[_Map], background: Value | None) -> set[_Map]:
    """Beside masks with many values, those of a folder that gives all its objects one value."""
    if max(len(item.masks) for item in maps) <= 5:
        return set()
    folders, binary = defaultdict(list), set[_Map]()
    for item in maps:
        folders[item.source].append(item)
    for own in folders.values():
        values = {value for item in own for value in item.masks} - {background}
        masks = (item.masks[value] for item in own for value in values & item.masks.keys())
        if len(values) == 1 and (VOID in values or median(map(shapes.count_parts, masks)) >= 3):
            binary.update(own)
    return binary


def _look_like_ids(maps: list[_Map], reserved: set[Value | None], task: Task | None) -> bool:
    """Ids mark one connected part each, and there are many or they count up from 1."""
    used = [item.masks.keys() - reserved for item in maps]
    most = max(map(len, used))
    if most < 2:
        return False
    whole = [
        shapes.count_parts(item.masks[value]) == 1
        for item, values in zip(maps, used, strict=True)
        for value in values
    ]
    counting = all(values == set(range(1, len(values) + 1)) for values in used)
    varied = len({len(values) for values in used if values}) > 1
    likely = most >= 5 or (counting and varied) or task == "objects"
    return likely and sum(whole) >= (0.6 if most >= 20 else 0.8) * len(whole)


def _mostly_zero(areas: Counter[Value]) -> bool:
    return areas[0] > 0.8 * areas.total()


def _named_values(names: Names, areas: Counter[Value]) -> dict[Value, str]:
    if isinstance(names, dict):
        return names
    numbers = {value for value in areas if isinstance(value, int)} - {VOID}
    if not names:
        return {}
    # Values spread for the eye, such as 0, 128 and 255, are named in their order.
    spread = 0 in areas and min(numbers - {0}, default=VOID) > len(names)
    if spread and len(areas) - len(names) in (0, not is_background(names[0])):
        return dict(zip(sorted(areas), ["background", *names][-len(areas) :], strict=True))
    if is_background(names[0]):
        return dict(enumerate(names))
    # A list may leave the background out, and so count from 1.
    spare = len(names) - max(numbers, default=0)
    from_one = spare <= 0 or (spare > 1 and _mostly_zero(areas))
    return dict(enumerate(["background", *names] if from_one else names))


def _class_legend(maps: list[_Map], names: Names) -> tuple[Legend, dict[Value, str]]:
    """The legend, and the class name or IGNORE of each value that is not background."""
    areas = _areas(maps)
    background = _background(areas)
    void = _void(maps)
    values = sorted(areas.keys() - void - {background})  # type: ignore[type-var]
    listed = [name for name in _named_values(names, areas).values() if not is_background(name)]
    binary = len(values) == 1 or (values == [1, VOID] and VOID not in void)
    if binary and (len(listed) < 2 and not isinstance(names, dict)):
        name = listed[0] if listed else FOREGROUND
        meaning = dict.fromkeys(values, name) | dict.fromkeys(void, IGNORE)
        return Legend("regions", (name,), (values[-1],), background), meaning
    if len(values) > MAX_CLASS_VALUES:
        raise UserError(f"its masks have {len(values)} values: too many for classes, and no ids")
    if not names:
        named = {value: numbered_class(value) for value in values}
    else:
        named = _named_values(names, areas)
        void = (void | {VOID}) - named.keys()
        if not any(map(is_background, named.values())) and background in named:
            background = None
        background = next((v for v, name in named.items() if is_background(name)), background)
        if unnamed := [value for value in values if value not in {*named, *void, background}]:
            raise UserError(f"its masks have values that the class list lacks: {unnamed[:9]}")
    void |= {value for value, name in named.items() if is_void(name)}
    named = {value: name for value, name in named.items() if value not in {*void, background}}
    legend = Legend("regions", tuple(named.values()), tuple(named), background)
    return legend, named | dict.fromkeys(void, IGNORE)


def _add_ids(item: _Map, reserved: set[Value | None], void: set[Value], name: str) -> None:
    masks = [mask for value, mask in item.masks.items() if value not in reserved]
    if len(masks) > 16 and median(mask.area for mask in masks) < 4:
        raise UserError("most of its values cover a few pixels; export it without smoothing")
    for mask in masks:
        item.sheet.add(name, mask)
    for value in void & item.masks.keys():
        item.sheet.add(IGNORE, item.masks[value])


def _name_by_class_map(objects: Sheet, classes: Sheet) -> None:
    """VOC keeps the classes of its objects in a second image."""
    for number, (unnamed, mask, score) in enumerate(objects.objects):
        overlaps = [(mask.overlap(region), name) for name, region, _ in classes.objects]
        overlap, name = max(overlaps, default=(0, unnamed))
        objects.objects[number] = (name if overlap else unnamed, mask, score)
    objects.ignore = objects.ignore or classes.ignore


def _add_parts(item: _Map, background: Value | None, name: str) -> None:
    for value in item.masks.keys() - {background}:
        item.source.remarks["One value, so each connected part is an object"] += [item.sheet.image]
        for part in item.sheet.within_limits(shapes.parts(item.masks[value])):
            item.sheet.add(name, part)


def _by_names(sources: list[Source]) -> list[_Set]:
    """Folders with the same class list are one set. Those with none join it, if it is alone."""
    sets: dict[str, _Set] = {}
    for source in sources:
        names: Names = []
        if file := find_above(source.path, NAME_FILES):
            with source.checking(file):
                names = read_class_names(file)
        sets.setdefault(fold(repr(names)), _Set(names, file, [])).sources.append(source)
    if len(sets) == 2 and (unnamed := sets.pop("[]", None)):
        next(iter(sets.values())).sources += unnamed.sources
    return list(sets.values())


def _interpret(masks: _Set, task: Task | None, model: Legend | None) -> str:
    sources, names = masks.sources, masks.names
    maps = _load(sources, names)
    if not maps:
        return ""
    areas = _areas(maps)
    background = _background(areas)
    void = _void(maps)
    reserved = {background, *void}
    # The masks at hand may lack the class which shows that the list counts from 1.
    known = map(fold, model.classes) if model and model.background is not None else ()
    if isinstance(names, list) and names and fold(names[0]) in known and _mostly_zero(areas):
        names = ["background", *names]
    hints = {*words(sources[0].path.name), *words(maps[0].sheet.label_file.stem)[-1:]}
    named = _named_values(names, areas)
    listed = [name for name in named.values() if not is_background(name)]
    all_named = areas.keys() - reserved <= named.keys()
    many = max(len(item.masks.keys() - reserved) for item in maps) > 1
    binary = _binary(maps, background)
    others = [item for item in maps if item not in binary]
    if (hints & _ID_WORDS and (many or "segmentationobject" in hints)) or (
        not hints & _CLASS_WORDS and not all_named and _look_like_ids(others, reserved, task)
    ):
        name = listed[0] if len(listed) == 1 else UNNAMED
        for item in maps:
            with item.source.checking(item.sheet.label_file):
                if "segmentationobject" in hints and len(item.masks) == 256:
                    raise UserError("past 254 objects, this format repeats its ids; export as COCO")
                if item in binary:
                    _add_parts(item, background, name)
                else:
                    _add_ids(item, reserved, void, name)
        return "Mask values are object ids. If they are classes, name them in a classes.txt."
    with sources[0].checking(sources[0].path):
        legend, meaning = _class_legend(maps, names)
        for item in maps:
            item.source.legend, item.source.classes = legend, list(legend.classes)
            for value, mask in item.masks.items():
                if value in meaning:
                    item.sheet.add(meaning[value], mask)
        shown: dict[Value | None, str] = {legend.background: "background"}
        shown.update(meaning.items())
        key = ", ".join(f"{value} = {shown[value]}" for value in sorted(areas) if value in shown)
        origin = f" (named by {masks.names_file})" if names else ""
        return f"Mask values{origin}: {key.replace(IGNORE, 'ignored')}."
    return ""


def _is_class_half(half: Source, source: Source) -> bool:
    names = fold(half.path.name), fold(source.path.name)
    beside = half.path.parent == source.path.parent
    return beside and names == ("segmentationclass", "segmentationobject")


def class_halves(sources: list[Source]) -> list[Source]:
    """VOC's SegmentationClass folders that lie beside a SegmentationObject folder."""
    masks = [source for source in sources if source.format == "masks"]
    objects = [source for source in masks if fold(source.path.name) == "segmentationobject"]
    return [half for half in masks if any(_is_class_half(half, source) for source in objects)]


def read_mask_sets(
    sources: list[Source], halves: list[Source], task: Task | None, model: Legend | None
) -> list[str]:
    """Fill the sheets of `sources`, with classes from VOC's `halves`. Returns lines for the log."""
    notes = [_interpret(masks, task, model) for masks in _by_names(sources)]
    halves = [half for half in halves if any(_is_class_half(half, source) for source in sources)]
    if halves:
        for masks in _by_names(halves):
            _interpret(masks, "regions", model)
        classes = {sheet.image: sheet for half in halves for sheet in half.sheets}
        for source in sources:
            source.classes = halves[0].classes
            for sheet in source.sheets:
                if sheet.image in classes:
                    _name_by_class_map(sheet, classes[sheet.image])
        sources[0].problems += [problem for half in halves for problem in half.problems]
        return ["Objects are from SegmentationObject, and their classes from SegmentationClass."]
    return list(filter(None, dict.fromkeys(notes)))
