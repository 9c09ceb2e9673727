"""NIfTI volumes: the boxes must lie on the labelled voxels, however the files are stored."""

import json
import tracemalloc
from collections import Counter
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
import pytest
from folder_writers import contents, put, warned

from data import InputError
from support.readers.folders import read_folder
from support.readers.scans import open_scan
from support.readers.volume import Nifti
from support.run.benchmarks import locate
from support.run.tasks import TaskOptions, load_task

SAMPLE = Path(__file__).parents[2] / "shared" / "data" / "native" / "hippocampus_nifti"
LABELS = np.zeros((12, 10, 6), np.uint8)  # towards the patient's right, front and head
LABELS[1:4, 2:7, 1:3] = 1
SCAN = LABELS.astype(np.int16) * 1000 - 800
JUTTING = nibabel.affines.from_matvec(np.diag([0.5, 0.7, 3]), [0, 0, 12])  # by two slices
STORED = list(product(permutations(range(3)), [(), (0,), (1, 2), (0, 1, 2)]))


def save(path, voxels, order=(0, 1, 2), flips=(), affine=None):
    own = np.diag([0.5, 0.7, 3, 1])
    for axis in flips:
        own[axis, [axis, 3]] = -own[axis, axis], own[axis, axis] * (voxels.shape[axis] - 1)
    stored = np.flip(voxels, flips).transpose(*order, *range(3, voxels.ndim))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(stored, own[:, [*order, 3]] if affine is None else affine).to_filename(path)
    return stored


def pair(root, name="a", scan=SCAN, labels=LABELS, **how):
    save(root / f"imagesTr/{name}.nii.gz", scan)
    save(root / f"labelsTr/{name}.nii.gz", labels, **how)
    return root


@pytest.mark.parametrize(
    "plane, box, count",  # the patient's right is on the left, and their front on top or left
    [("axial", [8, 3, 11, 8], 2), ("coronal", [8, 3, 11, 5], 5), ("sagittal", [3, 3, 8, 5], 3)],
)
@pytest.mark.slow
def test_any_orientation_gives_the_same_boxes_and_they_map_back(tmp_path, plane, box, count):
    for i, (order, flips) in enumerate(STORED):
        stored = save(tmp_path / "images/a.nii", SCAN, order, flips)
        save(tmp_path / "labels/a.nii", LABELS, *STORED[(7 * i + 3) % len(STORED)])
        scan = open_scan(tmp_path / "images/a.nii", plane)
        samples = read_folder(tmp_path, plane=plane).splits["train"]
        assert [s.boxes.tolist() for s in samples if s.labels] == [[box]] * count
        covered = np.zeros(stored.shape, bool)
        for number, sample in enumerate(samples):
            assert sample.load().getbbox() == (tuple(box) if sample.labels else None)
            if sample.labels:
                i0, j0, k0, i1, j1, k1 = map(int, scan.voxels(number, box))
                covered[i0:i1, j0:j1, k0:k1] = True
        assert np.array_equal(covered, stored > 0)


def test_grey_levels_are_the_volumes_or_the_windows(tmp_path):
    scan = np.zeros(LABELS.shape, np.float32) + np.float32([-1000, -160, -60, 240, 20, 1550])
    pair(tmp_path, scan=scan)

    def levels(**options):
        samples = read_folder(tmp_path, **options).splits["train"]
        return [s.load().getpixel((0, 0))[0] for s in samples], {s.digest for s in samples}

    assert levels()[0] == [0, 84, 94, 124, 102, 255]
    assert levels(window="abdomen")[0] == [0, 0, 64, 255, 115, 255]
    assert levels(window="40,400") == levels(window="abdomen")
    assert len(levels()[1] | levels(window="lung")[1]) == 12
    with pytest.raises(InputError, match="--window liver: expected lung"):
        read_folder(tmp_path, window="liver")


@pytest.mark.parametrize(
    "image, labels",
    [
        ("imagesTr/c_{}_0000.nii.gz", "labelsTr/c_{}.nii.gz"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("images/img{}.nii.gz", "labels/label{}.nii"),
        ("sub-{0}/sub-{0}_T1w.nii.gz", "sub-{0}/sub-{0}_T1w_mask.nii.gz"),
    ],
)
def test_layouts_of_volumes(tmp_path, image, labels):
    root = tmp_path / "liver"
    for n in 1, 2:
        save(root / image.format(n), SCAN + n)
        save(root / labels.format(n), np.roll(LABELS, n, 2).astype(np.float32))
    found = {name: boxes for name, boxes in contents(read_folder(root))["train"].items() if boxes}
    names = [f"{image.format(n)}#00{n + k}" for n in (1, 2) for k in (1, 2)]
    assert found == dict.fromkeys(names, [("liver", 8, 3, 11, 8)])


def test_the_decathlons_test_labels_and_further_channels(tmp_path):
    pair(tmp_path, scan=np.stack([SCAN, -SCAN], 3))
    save(tmp_path / "imagesTs/b.nii", SCAN)
    save(tmp_path / "labelsTs/b.nii", LABELS)
    dataset = read_folder(tmp_path)
    assert list(dataset.splits) == ["train", "test"] and warned(dataset, "fourth axis")
    assert dataset.splits["train"][1].load().getbbox() == (8, 3, 11, 8)


@pytest.mark.parametrize("held", ["test", "val"])
def test_a_decathlon_set_that_was_dealt_into_splits_keeps_them(tmp_path, held):
    pair(tmp_path / "train", "a")
    pair(tmp_path / held, "b", SCAN + 1)
    splits = read_folder(tmp_path).splits
    volumes = {split: {s.name.split("#")[0] for s in part} for split, part in splits.items()}
    assert volumes == {"train": {"train/imagesTr/a.nii.gz"}, held: {f"{held}/imagesTr/b.nii.gz"}}


@pytest.mark.parametrize(
    "labels, how, message",
    [
        (LABELS[:, :, :5], {"affine": np.eye(4)}, "12 x 10 x 5 .* 12 x 10 x 6"),
        (LABELS, {"affine": np.diag([-1, -1, 1, 1])}, "the image's affine"),
        (LABELS[:, :, :4], {"affine": JUTTING}, "does not lie on"),
        (LABELS * np.float32(0.7), {}, "whole numbers"),
        (np.stack([LABELS] * 2, 3), {}, "3 axes"),
    ],
)
def test_a_label_volume_that_does_not_fit_is_refused(tmp_path, labels, how, message):
    with pytest.raises(InputError, match=f"labelsTr.a.nii.gz: .*{message}"):
        read_folder(pair(tmp_path, labels=labels, **how))


def test_a_label_volume_one_voxel_thick_is_cut_in_its_images_plane(tmp_path):
    affine = nibabel.affines.from_matvec(np.diag([0.5, 0.7, 3]), [1, 0, 0])
    samples = read_folder(pair(tmp_path, labels=LABELS[2:3], affine=affine)).splits["train"]
    assert [s.boxes.tolist() for s in samples if s.labels] == [[[9, 3, 10, 8]]] * 2


def test_a_table_names_slices_and_a_folder_labels_them_all(tmp_path):
    for name in "ill/a.nii", "well/b.nii":
        save(tmp_path / name, SCAN + len(name))
    dataset = read_folder(tmp_path)
    assert len(dataset.splits["train"]) == 12
    put(tmp_path, {"t.csv": "image,label,slice,x,y,w,h\na,cyst,4,1,1,2,2"})
    assert contents(read_folder(tmp_path)) == {"train": {"ill/a.nii#004": [("cyst", 1, 1, 3, 3)]}}
    for row, message in ("a,cyst,6", "slices 0 to 5, not 6"), ("a,cyst,", "`slice` column"):
        with pytest.raises(InputError, match=message):
            read_folder(put(tmp_path, {"t.csv": f"image,label,slice,x,y,w,h\n{row},1,1,2,2"}))


def test_the_size_limit_is_checked_in_the_header(tmp_path):
    for depth in 2000, 3900:
        header = nibabel.Nifti1Header()
        header.set_data_shape((512, 512, depth))
        (tmp_path / f"{depth}.nii").write_bytes(header.binaryblock + bytes(4))
    assert len(open_scan(tmp_path / "2000.nii").slices) == 2000
    with pytest.raises(InputError, match="3900.nii: .*limit is 1,000,000,000"):
        open_scan(tmp_path / "3900.nii")


def task_of(folder, **options):
    options = TaskOptions(tasks=str(folder), **options)
    return load_task(locate(options.tasks, None, 0)[0], options)


@pytest.mark.parametrize("eval_split", [None, "unused"])
def test_a_task_keeps_volumes_apart_and_unpacks_none_again(tmp_path, monkeypatch, eval_split):
    for n in range(5):
        pair(tmp_path, str(n), SCAN + n)
    task = task_of(tmp_path, eval_split=eval_split)
    trained, scored = ({s.name.split("#")[0] for s in part} for part in (task.train, task.test))
    assert scored and not trained & scored
    monkeypatch.delattr(Nifti, "_read")
    for sample in task.train + task.test:
        assert sample.load().getbbox() == ((8, 3, 11, 8) if sample.labels else None)


@pytest.mark.slow
def test_memory_does_not_follow_the_number_of_volumes(tmp_path):
    labels, peaks = np.pad(LABELS, ((0, 244), (0, 246), (0, 0))), []
    for count in 2, 8:
        for n in range(count):
            pair(tmp_path, str(n), labels.astype(np.int16) + n, labels)
        tracemalloc.start()
        task_of(tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < labels.size * 2


@pytest.mark.skipif(not SAMPLE.is_dir(), reason="needs the real samples")
def test_the_published_volumes():
    dataset = read_folder(SAMPLE)
    (samples,) = dataset.splits.values()
    counts = Counter(dataset.classes[c] for sample in samples for c in set(sample.labels))
    found = {"images": len(samples), "slices_with_class": counts}
    assert found == json.loads((SAMPLE / "expected.json").read_bytes())
