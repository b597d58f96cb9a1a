import json
import re

import pytest
import torch
from PIL import Image

from fastbin.data.detection import open_detection
from fastbin.data.detection.loading import TrainingSample
from fastbin.data.order import ShuffledOrder
from fastbin.data.paired import PairedBatches
from fastbin.errors import FastbinError
from tests.downstream.layouts import coco_crowd, coco_object, voc_object, write_coco, write_voc

CAT = voc_object("cat", (1, 1, 20, 10))


@pytest.fixture
def voc(tmp_path):
    hand = voc_object("hand", (1, 1, 5, 5)).replace("object", "part")
    person = voc_object("person", (11, 21, 40, 48), difficult=1, inner=hand)
    clicked, outside = voc_object("cat", (9, 9, 9, 9)), voc_object("cat", (70, 5, 90, 20))
    return write_voc(tmp_path, {"trainval": {"a": [CAT, person, clicked], "b": []}, "test": {"c": [CAT, outside]}})


@pytest.fixture
def coco(tmp_path):
    scene = [coco_object(18, 30, 4, 20, 10), coco_crowd(3, 16), coco_object(3, 5, 5, 0, 7)]
    return write_coco(tmp_path, {"train2017": [scene, []], "val2017": [scene]})


def test_voc_boxes_classes_and_flags(voc):
    dataset = open_detection(voc)
    assert dataset.classes == ("cat", "person")
    first, empty = dataset.train
    assert first.boxes.tolist() == [[0, 0, 20, 10], [10, 20, 40, 48]]
    assert (first.labels.tolist(), first.ignored.tolist()) == ([1, 2], [False, True])
    assert empty.boxes.shape == (0, 4)
    assert dataset.skipped_boxes == 2


def test_voc_years_train_together_and_the_oldest_is_scored(tmp_path):
    write_voc(tmp_path / "VOCdevkit/VOC2007", {"trainval": {"a": [CAT]}, "test": {"b": [CAT]}})
    write_voc(tmp_path / "VOCdevkit/VOC2012", {"trainval": {"c": [CAT], "d": [CAT]}})
    dataset = open_detection(tmp_path)
    assert [sample.image.stem for sample in dataset.train] == ["a", "c", "d"]
    assert [sample.image.stem for sample in dataset.val] == ["b"]


def test_voc_never_scores_images_it_trains_on(tmp_path):
    write_voc(tmp_path, {"train": {"a": [CAT]}, "val": {"b": [CAT]}, "trainval": {"a": [CAT], "b": [CAT]}})
    assert [sample.image.stem for sample in open_detection(tmp_path).train] == ["a"]
    dataset = open_detection(tmp_path, train_split="trainval")
    assert [[sample.image.stem for sample in part] for part in (dataset.train, dataset.val)] == [["a"], ["b"]]


def test_voc_as_other_tools_save_it(voc):
    clean = open_detection(voc).train[0]
    (voc / "ImageSets/Main/trainval.txt").write_bytes(b"\xef\xbb\xbfa \r\n\r\nb\r\n")
    file = voc / "Annotations/a.xml"
    text = file.read_text().replace(">20<", "> 20.0 <").replace(">cat<", ">\n cat\n<").replace(">64<", ">0<")
    file.write_text(text.replace("<difficult>0</difficult>", ""), encoding="utf-16")
    (voc / "JPEGImages/a.jpg").rename(voc / "JPEGImages/a.JPEG")
    messy = open_detection(voc).train[0]
    assert (messy.boxes.tolist(), messy.labels.tolist()) == (clean.boxes.tolist(), clean.labels.tolist())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("</annotation>", ""),
        (">20<", ">wide<"),
        (">20<", ">nan<"),
        ("xmax", "x"),
        ("cat", ""),
        (">0</diff", ">2</diff"),
    ],
)
def test_a_broken_voc_annotation_is_named(voc, old, new):
    file = voc / "Annotations/c.xml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(FastbinError, match=re.escape(str(file))):
        open_detection(voc)


def test_an_image_resized_after_labelling_is_refused(voc):
    Image.new("RGB", (32, 24)).save(voc / "JPEGImages/c.jpg")
    with pytest.raises(FastbinError, match=r"c\.xml describes an image of 64x48.*32x24"):
        open_detection(voc).val[0].pixels()


def test_coco_ids_become_labels_and_crowds_are_not_trained_on(coco):
    dataset = open_detection(coco, masks=True)
    assert (dataset.classes, dataset.skipped_boxes) == (("car", "dog"), 2)
    assert (dataset.val[0].labels.tolist(), dataset.val[0].ignored.tolist()) == ([2, 1], [False, True])
    load = TrainingSample.of(dataset, masks=True, ssd_augmentation=False)
    seen = set()
    for _ in range(12):
        target = load(dataset.train[0])["targets"]
        ((left, top, right, bottom),) = target["boxes"].int().tolist()
        assert target["masks"][0, top:bottom, left:right].all()
        assert target["masks"].sum() == 200
        seen.add((left, top, right, bottom))
    assert seen == {(30, 4, 50, 14), (14, 4, 34, 14)}
    assert load(dataset.train[1])["targets"]["masks"].shape == (0, 48, 64)


def test_a_roboflow_export_has_no_class_for_its_parent_category(tmp_path):
    write_coco(tmp_path, {split: [[coco_object(1, 0, 0, 5, 5)]] for split in ("train", "valid")})
    family = [{"id": 0, "name": "hole", "supercategory": "none"}, {"id": 1, "name": "hole", "supercategory": "hole"}]
    for split in ("train", "valid"):
        official = tmp_path / f"annotations/instances_{split}.json"
        document = json.loads(official.read_text()) | {"categories": family}
        (tmp_path / split / "_annotations.coco.json").write_text(json.dumps(document))
        official.unlink()
    dataset = open_detection(tmp_path)
    assert (dataset.classes, dataset.val[0].labels.tolist()) == (("hole",), [1])


def test_coco_classes_are_matched_by_name_across_files(coco):
    write_coco(coco, {"val2017": [[coco_object(1, 0, 0, 5, 5)]]}, categories=[(1, "dog")])
    dataset = open_detection(coco)
    assert dataset.classes[dataset.val[0].labels[0] - 1] == "dog"


@pytest.mark.parametrize(
    "change",
    [
        {"category_id": 99},
        {"image_id": 1},
        {"bbox": [1, 2, 3]},
        {"bbox": None},
        {"segmentation": []},
        {"segmentation": [[1, 2, 3]]},
        {"segmentation": [[0, 0, 9, 9, 1e12, 0]]},
        {"segmentation": {"size": [48, 64], "counts": [5, 10**6]}},
    ],
)
def test_a_broken_coco_annotation_is_named(coco, change):
    file = coco / "annotations/instances_val2017.json"
    document = json.loads(file.read_text())
    document["annotations"][1] |= change
    file.write_text(json.dumps(document))
    with pytest.raises(FastbinError, match=r"instances_val2017\.json \(annotation 1\)"):
        open_detection(coco, masks=True)


def test_a_missing_coco_image_and_a_cut_file_are_named(coco):
    (coco / "val2017/000000000000.jpg").unlink()
    with pytest.raises(FastbinError, match=r"000000000000\.jpg, which does not exist"):
        open_detection(coco)
    (coco / "annotations/instances_train2017.json").write_text('{"images": [')
    with pytest.raises(FastbinError, match=r"instances_train2017\.json"):
        open_detection(coco)


def test_augmented_batches_depend_on_seed_epoch_and_position_alone(voc):
    dataset = open_detection(voc)
    load = TrainingSample.of(dataset, masks=False, ssd_augmentation=True)

    def pixels(epoch, start=0, workers=0):
        batches = PairedBatches(dataset.train, load, ShuffledOrder(2, 1), workers=workers)
        return [batch["images"][0].tolist() for batch in batches.epoch(epoch, start)]

    state = torch.get_rng_state()
    assert pixels(0)[1:] == pixels(0, start=1, workers=1)
    assert sorted(pixels(0)) != sorted(pixels(1))
    assert torch.equal(state, torch.get_rng_state())


def rewritten(coco, change):
    """The validation image after `change` has edited its file's images, annotations and categories."""
    file = coco / "annotations/instances_val2017.json"
    document = json.loads(file.read_text())
    change(document["images"][0], document["annotations"], document["categories"])
    file.write_text(json.dumps(document))
    return open_detection(coco, masks=True)


def as_fractions(image, objects, categories):
    for entry in objects:
        entry["bbox"] = [value / side for value, side in zip(entry["bbox"], (64, 48) * 2, strict=True)]
    objects[0]["segmentation"] = [
        [v / side for v, side in zip(objects[0]["segmentation"][0], (64, 48) * 4, strict=True)]
    ]


def other_spellings(image, objects, categories):
    categories[1]["name"] = "Car "
    categories.append({"id": 40, "name": "DOG"})
    objects[0]["category_id"] = "40"


@pytest.mark.parametrize(
    "change",
    [
        lambda image, *_: image.update(width=-1, height=-1),
        lambda image, *_: image.update(width=0, height=None),
        lambda image, *_: image.update(file_name="val2017\\" + image["file_name"]),
        lambda image, *_: image.update(file_name="C:\\Users\\me\\" + image["file_name"]),
        lambda image, objects, _: objects[0].update(bbox=[50, 14, -20, -10]),
        as_fractions,
        other_spellings,
    ],
)
def test_coco_as_other_tools_save_it(coco, change):
    clean, messy = open_detection(coco, masks=True), rewritten(coco, change)
    assert (messy.classes, messy.val[0].labels.tolist()) == (clean.classes, clean.val[0].labels.tolist())
    assert messy.val[0].boxes == pytest.approx(clean.val[0].boxes)
    assert messy.val[0].run_lengths() == clean.val[0].run_lengths()


def test_a_split_whose_boxes_mostly_miss_their_images_is_refused(coco):
    with pytest.raises(FastbinError, match="Most boxes"):
        rewritten(coco, lambda image, objects, _: objects[1].update(bbox=[70, 50, 5, 5]))


@pytest.mark.parametrize(("box", "message"), [([0.8, 0.5, 0.3, 0.2], "centre"), ([40, 20, 60, 44], "right, bottom")])
def test_boxes_in_another_convention_are_refused(coco, box, message):
    with pytest.raises(FastbinError, match=message):
        rewritten(coco, lambda image, objects, _: [entry.update(bbox=box) for entry in objects])


def test_voc_placeholders_fractions_spellings_and_paths(tmp_path):
    shares, dragged = voc_object("Cat", (0.25, 0.5, 0.5, 1)), voc_object("CAT", (20, 10, 1, 1))
    write_voc(tmp_path, {"train": {"a": [CAT, dragged]}, "val": {"b": [shares]}})
    (tmp_path / "ImageSets/Main/val.txt").write_text("# held out\nD:\\voc\\JPEGImages\\b.jpg\n")
    for file in tmp_path.glob("Annotations/*"):
        file.write_text(file.read_text().replace(">64<", ">-1<").replace(">48<", ">-1<"))
    dataset = open_detection(tmp_path)
    assert (dataset.classes, dataset.train[0].boxes.tolist()) == (("cat",), [[0, 0, 20, 10]] * 2)
    assert dataset.val[0].boxes.tolist() == [[16, 24, 32, 48]]


def test_a_later_run_is_not_scored_on_what_an_earlier_one_trained_on(tmp_path):
    write_voc(tmp_path, {"train": {"a": [CAT], "b": [CAT]}, "val": {"c": [CAT]}, "test": {"a": [CAT], "d": [CAT]}})
    earlier = {"run": open_detection(tmp_path, "train", "val").split_metadata}
    later = open_detection(tmp_path, "train", "test", earlier=earlier)
    assert [[sample.image.stem for sample in part] for part in (later.train, later.val)] == [["a", "b"], ["d"]]
