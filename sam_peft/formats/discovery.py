"""Finding the label files in a folder, and choosing where two label the same images."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from sam_peft.errors import UserError
from sam_peft.formats.coco import is_coco, read_coco
from sam_peft.formats.files import ImageIndex, fold, read_json, split_in, split_of, walk
from sam_peft.formats.layout import find_masks, photos, without_splits
from sam_peft.formats.mask_sets import is_class_half, pair_masks
from sam_peft.formats.source import Source


@dataclass
class Folder:
    root: Path
    photos: list[Path]
    sources: list[Source] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)


def discover(path: Path) -> Folder:
    root = path if path.is_dir() else path.parent
    files = walk(root)
    folder = Folder(root, photos(files, root))
    images = folder.photos
    if not images and "annotation" in fold(root.name):
        images = photos(walk(root.parent), root.parent)
    index = ImageIndex(images)
    for file in files if path.is_dir() else [path]:
        if file.suffix.lower() == ".json":
            source = Source("JSON", file, split_of(file.parent, root) or split_in(file.stem))
            with source.checking(file):
                document = read_json(file)
                if is_coco(document):
                    source.format = "COCO"
                    read_coco(source, document, index)
                else:
                    folder.unread.append(file)
                    continue
            folder.sources.append(source)
    for place, masks in find_masks(files, root).items() if path.is_dir() else ():
        folder.sources.append(Source("masks", place, split_of(place, root)))
        pair_masks(folder.sources[-1], masks, index, root)
    return folder


def choose(folder: Folder, labels: str | None) -> tuple[list[Source], list[Source]]:
    sources = folder.sources
    halves = [source for source in sources if is_class_half(source, sources)]
    return [source for source in sources if source not in halves], halves
