"""Writes small data sets in the official layouts."""

import json

import numpy as np
from PIL import Image


def write_image(path, width=64, height=48, boxes=()):
    """Dark noise of its own, with a bright patch for each (left, top, right, bottom)."""
    pixels = np.random.default_rng(list("/".join(path.parts[-3:]).encode())).integers(
        0, 40, (height, width, 3), dtype=np.uint8
    )
    for left, top, right, bottom in boxes:
        pixels[int(top) : int(bottom), int(left) : int(right)] = 230
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def voc_object(name, corners, difficult=0, inner=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name><difficult>{difficult}</difficult>{inner}<bndbox>{box}</bndbox></object>"


def write_voc(root, splits):
    """`splits` gives, for each split, the <object> elements of each image."""
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for split, images in splits.items():
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(images) + "\n")
        for name, objects in images.items():
            write_image(root / "JPEGImages" / f"{name}.jpg")
            size = "<size><width>64</width><height>48</height><depth>3</depth></size>"
            xml = f"<annotation>{size}{''.join(objects)}</annotation>"
            (root / "Annotations" / f"{name}.xml").write_text(xml, encoding="utf-8")
    return root


def coco_object(category, x, y, width, height, **fields):
    polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
    box = {"bbox": [x, y, width, height], "area": width * height}
    return {"category_id": category, **box, "iscrowd": 0, "segmentation": [polygon]} | fields


def coco_crowd(category, columns, height=48, width=64):
    """The image's first columns, as the uncompressed run lengths that COCO uses for crowds."""
    runs = {"size": [height, width], "counts": [0, columns * height, (width - columns) * height]}
    return coco_object(category, 0, 0, columns, height, iscrowd=1, segmentation=runs)


def write_coco(root, splits, categories=((18, "dog"), (3, "car"))):
    """`splits` gives, for each split, a list of annotations for each image."""
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for split, scenes in splits.items():
        images, annotations = [], []
        for number, objects in enumerate(scenes):
            name, image_id = f"{number:012}.jpg", 7 * number + 9
            boxes = [(x, y, x + w, y + h) for x, y, w, h in (entry["bbox"] for entry in objects)]
            write_image(root / split / name, boxes=boxes)
            images.append({"id": image_id, "file_name": name, "width": 64, "height": 48})
            for entry in objects:
                annotations.append({"id": len(annotations), "image_id": image_id} | entry)
        listed = [{"id": key, "name": name} for key, name in categories]
        document = {"images": images, "annotations": annotations, "categories": listed}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def write_dense(root, kind, targets):
    """`targets` gives a list of arrays for each split; they are saved as PNG, or as .npy if floating."""
    for split, arrays in targets.items():
        (root / split / kind).mkdir(parents=True, exist_ok=True)
        for number, array in enumerate(arrays):
            write_image(root / split / "images" / f"{number}.jpg", array.shape[1], array.shape[0])
            if array.dtype.kind == "f":
                np.save(root / split / kind / f"{number}.npy", array)
            else:
                Image.fromarray(array).save(root / split / kind / f"{number}.png")
    return root


def write_nyu(root, images, labels, depths, train, test):
    """Takes (N, H, W[, 3]) arrays and frame numbers from 1. Label n belongs to class (n - 1) % 40 + 1."""
    import h5py
    from scipy.io import savemat

    # MATLAB 7.3 is HDF5 behind a 512-byte header, with the axes of its H x W x 3 x N arrays reversed.
    with h5py.File(root / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"] = images.transpose(0, 3, 2, 1).astype(np.uint8)
        file["labels"] = labels.transpose(0, 2, 1).astype(np.uint16)
        file["depths"] = depths.transpose(0, 2, 1).astype(np.float32)
    splits = {"trainNdxs": train, "testNdxs": test}
    savemat(root / "splits.mat", {key: np.array(rows, np.uint16)[:, None] for key, rows in splits.items()})
    names = np.array([[f"class {number}" for number in range(1, 41)]], dtype=object)
    mapping = (np.arange(894) % 40 + 1).astype(np.uint8)
    savemat(root / "classMapping40.mat", {"mapClass": mapping[None], "className": names})
    return root
