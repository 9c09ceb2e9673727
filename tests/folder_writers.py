"""Writes small data sets in each format, for the readers' tests."""

import json
import zlib

import numpy as np
from PIL import Image


def put(root, files):
    """Name -> text, bytes, pixels, a JSON object, or the (width, height) of an image."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):  # a colour of its own, so that no two files are equal
            Image.new("RGB", content, zlib.crc32(name.encode()) & 0xFFFFFF).save(path)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def coco(images, ids=None):
    """`images` is {file name: ((width, height), [(class, x0, y0, x1, y1), ...])}."""
    ids = ids or {"polyp": 1}
    return {
        "categories": [{"id": i, "name": name} for name, i in ids.items()],
        "images": [
            {"id": i, "file_name": name, "width": width, "height": height}
            for i, (name, ((width, height), _)) in enumerate(images.items())
        ],
        "annotations": [
            {"image_id": i, "category_id": ids[label], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for i, (_, boxes) in enumerate(images.values())
            for label, x0, y0, x1, y1 in boxes
        ],
    }


def voc(name, size, boxes):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, x0, y0, x1, y1 in boxes
    )
    size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"


def contents(dataset):
    """{split: {image: its sorted class names, or its sorted (class, x0, y0, x1, y1)}}"""

    def describe(sample):
        names = [dataset.classes[label] for label in sample.labels]
        if dataset.kind == "classification":
            return sorted(names)
        return sorted((name, *box) for name, box in zip(names, sample.boxes.round(6).tolist()))

    return {split: {s.name: describe(s) for s in found} for split, found in dataset.splits.items()}


def warned(dataset, text):
    return any(text in warning for warning in dataset.warnings)
