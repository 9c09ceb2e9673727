"""Regions are compared with a flood fill, and each kind of mask with the shapes drawn in it."""

from itertools import product

import numpy as np
import pytest
from folder_writers import contents, put, warned
from PIL import Image, ImageFilter

from data import InputError
from support.readers.folders import read_folder

SIZE, LEFT, RIGHT = (64, 48), (8, 8, 24, 32), (32, 16, 56, 40)


def mask(left, right, dtype=np.uint8):
    pixels = np.zeros((48, 64, *np.shape(left)), dtype)
    pixels[8:32, 8:24], pixels[16:40, 32:56] = left, right
    return pixels


def boxes(root, **names):
    (found,) = contents(read_folder(root, **names))["train"].values()
    return found


def flood_fill(values):
    todo = set(map(tuple, np.argwhere(values).tolist()))
    while todo:
        region = [todo.pop()]
        for y, x in region:
            for near in product((y - 1, y, y + 1), (x - 1, x, x + 1)):
                if near in todo and values[near] == values[y, x]:
                    todo.remove(near)
                    region.append(near)
        ys, xs = zip(*region)
        if len(region) > 1:
            yield f"v{values[region[0]]}", min(xs), min(ys), max(xs) + 1, max(ys) + 1


@pytest.mark.parametrize("seed", range(6))
def test_regions_equal_a_flood_fill(tmp_path, seed):
    values = np.random.default_rng(seed).integers(-seed, 3, (21, 17)).clip(0).astype(np.uint8)
    put(tmp_path, {"images/a.png": (17, 21), "masks/a.png": values})
    assert boxes(tmp_path, names={"1": "v1", "2": "v2"}) == sorted(flood_fill(values))


@pytest.mark.parametrize(
    "name, pixels",
    [
        ("masks/a.png", mask(1, 1)),
        ("masks/a.png", mask(1, 1, bool)),
        ("masks/a.png", mask(300, 1000, np.uint16)),
        ("masks/a.png", mask((0, 0, 0, 255), (0, 0, 0, 255))),
        ("Ground Truth/A.tif", mask((0, 0, 128), (255, 0, 0))),
        ("masks/a.jpg", mask(255, 255)),
        ("images/a_mask.png", mask(255, 128)),
        ("gt/a.png", np.array(Image.fromarray(mask(255, 255)).filter(ImageFilter.GaussianBlur(1)))),
    ],
)
def test_kinds_of_mask_and_the_folders_name(tmp_path, name, pixels):
    root = put(tmp_path / "cyst", {"images/a.jpg": SIZE, name: pixels})
    assert boxes(root) == [("cyst", *LEFT), ("cyst", *RIGHT)]


def test_palette_indices_are_the_values(tmp_path):
    put(tmp_path, {"images/a.png": SIZE, "masks/a.png": SIZE})
    image = Image.fromarray(mask(1, 2))
    image.putpalette([255, 255, 255, 0, 0, 0, 9, 9, 9])
    image.save(tmp_path / "masks/a.png")
    assert warned(read_folder(tmp_path), "read as one class")
    assert boxes(tmp_path, names={"2": "tumor"}) == [("tumor", *RIGHT)]
    with pytest.raises(InputError, match="fits no mask value"):
        read_folder(tmp_path, names={"3": "tumor"})


def test_colours_in_a_jpeg(tmp_path):
    put(tmp_path, {"images/a.png": SIZE, "masks/a.jpg": mask((255, 0, 0), (0, 255, 0))})
    assert boxes(tmp_path, names={"red": "a", "#00ff00": "b"}) == [("a", *LEFT), ("b", *RIGHT)]


def test_a_white_background_is_noticed(tmp_path):
    put(tmp_path, {"images/a.png": SIZE, "masks/a.png": 255 - mask(255, 0)})
    assert warned(read_folder(tmp_path), "corners are not background")
    assert boxes(tmp_path, names={"0": "cup"}) == [("cup", *LEFT)]


def test_a_mask_folder_for_each_class_paired_by_number(tmp_path):
    files = {"masks/cup/m_7.png": mask(255, 0), "masks/disc/m_07.png": mask(0, 255)}
    put(tmp_path, files | {"images/eye7.png": SIZE})
    assert boxes(tmp_path) == [("cup", *LEFT), ("disc", *RIGHT)]


@pytest.mark.parametrize("layout", ["{patient}/{kind}/1.png", "{kind}/{patient}/1.png"])
def test_a_mask_goes_with_its_own_patients_image(tmp_path, layout):
    expected = {}
    for patient, pixels, box in ("p1", mask(1, 0), LEFT), ("p2", mask(0, 1), RIGHT):
        image, drawn = (layout.format(patient=patient, kind=kind) for kind in ("images", "masks"))
        put(tmp_path, {image: SIZE, drawn: pixels})
        expected[image] = [("cyst", *box)]
    assert contents(read_folder(tmp_path, names={"": "cyst"})) == {"train": expected}


@pytest.mark.parametrize(
    "pixels, message",
    [(mask(255, 255)[1:], "is 64 x 47"), (mask(255, 128), "as PNG"), (mask(1, 2), "as PNG")],
)
def test_masks_that_would_be_misread(tmp_path, pixels, message):
    with pytest.raises(InputError, match=f"a.jpg: .*{message}"):
        read_folder(put(tmp_path, {"images/a.png": SIZE, "masks/a.jpg": pixels}))
