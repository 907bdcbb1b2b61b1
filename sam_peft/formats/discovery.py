"""Finding the label files in a folder, and choosing where two label the same images."""

import re
import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import median_high

from sam_peft.errors import UserError
from sam_peft.formats.coco import is_coco, read_coco
from sam_peft.formats.files import fold, is_copy, read_json, split_in, split_of, walk
from sam_peft.formats.labelme import is_labelme, read_labelme
from sam_peft.formats.layout import find_masks, photos, without_splits
from sam_peft.formats.likeness import look_alike, originals, sketch
from sam_peft.formats.mask_sets import class_halves, pair_masks
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.source import Source
from sam_peft.formats.via import csv_entries, is_via_csv, read_via, via_entries, via_options
from sam_peft.formats.yolo import find_yolo, read_yolo

_LOG = re.compile(rb'(\{(?![^\n]*"(shapes|images|regions)")[^\n]*\}\r?\n){2}')


@dataclass
class Folder:
    root: Path
    photos: list[Path]
    sources: list[Source] = field(default_factory=list)
    class_halves: list[Source] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)
    results: list[Path] = field(default_factory=list)

    def new_source(self, kind: str, path: Path) -> Source:
        split = split_of(path, self.root) or (split_in(path.stem) if path.is_file() else None)
        self.sources.append(Source(kind, path, split))
        return self.sources[-1]


def _is_log(file: Path) -> bool:
    """Training logs hold one JSON value a line. Other invalid JSON may be damaged labels."""
    with file.open("rb") as text:
        return bool(_LOG.match(text.read(10_000)))


def _read_json_files(folder: Folder, files: list[Path], index: ImageIndex) -> None:
    labelme: dict[Path, Source] = {}
    for file in files:
        damaged, document = Source("JSON", file), None
        with damaged.checking(file):
            document = read_json(file)
        if is_coco(document):
            source = folder.new_source("COCO", file)
            with source.checking(file):
                read_coco(source, document, index)
        elif is_labelme(document):
            if file.parent not in labelme:
                labelme[file.parent] = folder.new_source("LabelMe", file.parent)
            with labelme[file.parent].checking(file):
                read_labelme(labelme[file.parent], file, document, index)
        elif entries := via_entries(document):
            source = folder.new_source("VIA", file)
            with source.checking(file):
                read_via(source, entries, index, via_options(document))
        else:
            with damaged.checking(file):
                if not damaged.problems or _is_log(file):
                    folder.unread.append(file)
                    continue
            folder.sources.append(damaged)


def _refuse_strays(sources: list[Source], strays: dict[tuple[Path, Path], Path]) -> None:
    for source in sources:
        for sheet in source.sheets:
            if home := strays.get((sheet.label_file, sheet.image)):
                source.problems.append(
                    f"{sheet.label_file}: its image {home / sheet.image.name} is missing. "
                    f"If that is {sheet.image}, copy it there."
                )
        source.sheets = [s for s in source.sheets if (s.label_file, s.image) not in strays]


def discover(path: Path) -> Folder:
    """Read every labelling in a folder, or the one in a file, each with its own problems."""
    root = path if path.is_dir() else path.parent
    files = walk(root)
    folder = Folder(root, photos(files, root))
    images = folder.photos
    if not images and fold(root.name) in ("annotations", "labels"):
        images = photos(walk(root.parent), root.parent)
    index = ImageIndex(images)
    if not path.is_dir() and path.suffix.lower() not in (".yaml", ".yml"):
        files = [path]
    _read_json_files(folder, [file for file in files if file.suffix.lower() == ".json"], index)
    for file in files:
        if file.suffix.lower() == ".csv" and is_via_csv(file):
            source = folder.new_source("VIA", file)
            with source.checking(file):
                read_via(source, csv_entries(file), index, {})
        elif file.suffix.lower() in (".xml", ".zip", ".geojson", ".roi"):
            folder.unread.append(file)
    for place, texts in find_yolo(files, index).items():
        read_yolo(folder.new_source("YOLO", place), texts, index, root)
    for place, masks in find_masks(files, root).items():
        pair_masks(folder.new_source("masks", place), masks, index, root)
    _refuse_strays(folder.sources, index.strays())
    folder.class_halves = class_halves(folder.sources)
    return folder


def _in_two_splits(a: Source, b: Source) -> bool:
    return bool(a.split and b.split and a.split != b.split)


def _rivals(sources: list[Source]) -> list[tuple[Source, Source]]:
    """Pairs that label the same image, or mostly copies of the same images."""
    same = defaultdict(list)
    for source in sources:
        for image in {sheet.image for sheet in source.sheets}:
            same[image].append(source)
    pairs = [pair for group in same.values() for pair in combinations(group, 2)]
    # One image in two splits is a mistake to report, not a choice to offer.
    pairs = [(a, b) for a, b in pairs if not _in_two_splits(a, b)]
    return list(dict.fromkeys(pairs + _copied(sources)))


def _copied(sources: list[Source]) -> list[tuple[Source, Source]]:
    """Copies have one name and the same bytes or, since converters compress anew, the same look."""
    named: dict[object, dict[Source, Path]] = defaultdict(dict)
    for source in sources:
        for sheet in source.sheets:
            named[source.split, fold(sheet.image.stem), sheet.shape][source] = sheet.image
    shared: dict[tuple[Source, Source], list[tuple[Path, Path]]] = defaultdict(list)
    for images in (group for group in named.values() if len(group) > 1):
        first, kinds = originals(images.values()), defaultdict(list)
        converted = len({source.format for source in images}) > 1
        for source, image in images.items():
            # Of many folders with one image, each is a sample and not a labelling.
            if len(source.sheets) > 1 or (converted and len(images) < 9):
                kinds[converted or first[image]].append(source)
        for a, b in (pair for group in kinds.values() for pair in combinations(group, 2)):
            if a.format != b.format or first[images[a]] == first[images[b]]:
                shared[a, b].append((images[a], images[b]))
    sketched = cache(sketch)

    def alike(images: tuple[Path, Path]) -> bool:
        with suppress(UserError):  # A damaged image is reported once it is chosen.
            return look_alike(*map(sketched, images))
        return True

    return [
        (a, b)
        for (a, b), images in shared.items()
        if 2 * len(images) > min(len(a.sheets), len(b.sheets))
        and median_high(map(alike, images[:5]))
    ]


def _option(name: str) -> str:
    return f"--labels {shlex.quote(name)}"


def _choices(sources: list[Source], root: Path) -> str:
    places = defaultdict(set)
    for source in sources:
        places[source.format].add(without_splits(source.path, root))
    return "; ".join(
        f"{_option(fold(kind) if len(paths) == 1 else path)} ({kind} in {root / path})"
        for kind, paths in places.items()
        for path in sorted(paths)
    )


def _by_path(sources: list[Source], root: Path) -> str:
    return " ".join(dict.fromkeys(_option(without_splits(s.path, root)) for s in sources))


def _as_path(labels: str) -> Path:
    return Path(fold(labels).replace("\\", "/"))


def _paths(source: Source, root: Path) -> set[Path]:
    own = source.path, source.path.relative_to(root), without_splits(source.path, root)
    return {_as_path(str(path)) for path in own}


def _is_named(source: Source, labels: str, root: Path) -> bool:
    wanted, paths = _as_path(labels), _paths(source, root)
    paths |= {above for path in paths for above in path.parents if above.name}
    names = {fold(source.format), fold(source.path.name), fold(source.path.stem)}
    return (
        str(wanted) in names or wanted in paths or Path(labels).resolve() == source.path.resolve()
    )


def _named(folder: Folder, sources: list[Source], name: str) -> list[Source]:
    root = folder.root
    named = [source for source in sources if _is_named(source, name, root)]
    named = named or [half for half in folder.class_halves if _is_named(half, name, root)]
    if sources and not named:
        raise UserError(f"{root}: no labels match {name}. Choose: {_choices(sources, root)}")
    return named


def _chosen(folder: Folder, sources: list[Source], names: list[str]) -> list[Source]:
    """All that the names match; where those are rivals, a source's own path means it alone."""
    matches = {name: _named(folder, sources, name) for name in names}

    def union() -> list[Source]:
        return list(dict.fromkeys(one for named in matches.values() for one in named))

    if _rivals(union()):
        for name, named in matches.items():
            exact = [one for one in named if _as_path(name) in _paths(one, folder.root)]
            matches[name] = exact or named
    return union()


def _splits_decided(sources: list[Source]) -> set[str | None]:
    """The splits whose other labels are left out once `sources` are chosen."""
    return {None, *(source.split or "train" for source in sources)}


def _is_result(source: Source, root: Path) -> bool:
    """Whether it lies in the output folder of `predict` or `inspect`."""
    labelme = next((f for f in (source.path, *source.path.parents) if f.name == "labelme"), None)
    out = (labelme or source.path).parent
    return source.generated and out.is_relative_to(root) and (out / "overlays").is_dir()


def _fill_blanks(sources: list[Source]) -> None:
    """An image that one tool only lists, and that is labelled elsewhere, has that one labelling."""
    blank = {sheet for source in sources for sheet in source.blank}
    if not blank:
        return
    labelled = defaultdict(list)
    for source in sources:
        for sheet in set(source.sheets) - blank:
            labelled[fold(sheet.image.name)].append((source, sheet.image))

    def filled(source: Source, image: Path) -> bool:
        return any(
            other is not source and not _in_two_splits(other, source) and is_copy(image, namesake)
            for other, namesake in labelled[fold(image.name)]
        )

    for source in sources:
        source.sheets = [s for s in source.sheets if not (s in blank and filled(source, s.image))]


def choose(folder: Folder, labels: str | list[str] | None) -> list[Source]:
    """The labellings to use. Those of different images are used together."""
    root = folder.root
    sources = [source for source in folder.sources if source not in folder.class_halves]
    results = [source for source in sources if _is_result(source, root)]
    if labels:
        chosen = _chosen(folder, sources, [labels] if isinstance(labels, str) else labels)
        # A choice in one split leaves the other splits, and damaged files, as they are.
        beaten = {source for pair in _rivals(sources) if set(pair) & set(chosen) for source in pair}
        splits = _splits_decided(chosen)
        sources = chosen + [
            source
            for source in sources
            if source not in {*chosen, *beaten, *results}
            and (source.split not in splits or source.format == "JSON")
        ]
    elif len(results) < len(sources):
        sources = [source for source in sources if source not in results]
    folder.results = [source.path for source in results if source not in sources]
    _fill_blanks(sources)
    if rivals := [source for pair in _rivals(sources) for source in pair]:
        splits = _splits_decided(rivals)
        others = [s for s in sources if s not in rivals and s.sheets and s.split in splits]
        more = (
            f"\nTo keep the labels of other images, add: {_by_path(others, root)}" if others else ""
        )
        raise UserError(
            f"{root}: the same images are labelled more than once.\n"
            f"Choose one: {_choices(rivals, root)}{more}"
        )
    return sources
