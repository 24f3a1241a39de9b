"""Readers against files as people save them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

import data
import eval_own
from ctta_eval import generated, images, readers
from ctta_eval.preprocess import NORMALIZE, Input
from ctta_eval.streams import Selection
from tests.conftest import (
    CLASSES,
    SOURCE,
    arrays,
    failure,
    plain_error,
    results,
    scores,
    write_folder,
    write_image,
    write_npz,
)  # fmt: skip

GREY = np.random.RandomState(0).randint(0, 256, (12, 20), dtype=np.uint8)
RGB = np.stack([GREY] * 3, -1)


def pixels(domain):
    domain.prepare()
    return np.stack([domain.read(row) for row in domain.rows])


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


def deep_colour(path, values):
    """A PNG with 16 bits in each of three channels, which Pillow cannot write."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + head + body)


def saver(array, mode=None, **options):
    return lambda path: (
        Image.fromarray(array).convert(mode).save(path, **options)
        if mode
        else Image.fromarray(array).save(path, **options)
    )


@pytest.mark.parametrize(
    "name, save",
    [
        ("grey.png", saver(GREY)),
        ("grey.pgm", saver(GREY)),
        ("cmyk.TIF", saver(RGB, "CMYK")),
        ("rgba.PNG", saver(RGB, "RGBA")),
        ("grey and alpha.png", saver(GREY, "LA")),
        ("palette é.png", saver(GREY, "P")),
        ("lossless.webp", saver(RGB, lossless=True)),
        ("a.jp2", saver(RGB)),
        ("a.tga", saver(RGB)),
        ("16 bit.png", saver(GREY.astype(np.uint16) * 257)),
        ("16 bit.pgm", saver(GREY.astype(np.uint16) * 257)),
        ("16 bit.tif", saver((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("48 bit.png", lambda path: deep_colour(path, RGB.astype(np.uint16) * 257)),
        ("float.tiff", saver(GREY.astype(np.float32) / 255)),
        ("exif.png", rotated),
    ],
)
def test_ordinary_images_read_like_clean_ones(tmp_path, name, save):
    folder = tmp_path / "extra level" / "cafe\u0301"
    folder.mkdir(parents=True)
    for stray in ("other", "__MACOSX"):
        (folder.parent / stray).mkdir()
    for stray in (".DS_Store", f"._{name}", "Thumbs.db"):
        (folder / stray).write_bytes(b"junk")
    save(folder / name)
    domain = readers.from_folder(tmp_path)
    assert np.array_equal(pixels(domain), RGB[None])
    assert domain.classes == ("caf\u00e9", "other") and domain.labels.tolist() == [0]


@pytest.mark.parametrize(
    "name, save, cause",
    [
        ("float to 255.tif", saver(GREY.astype(np.float32)), "range is unknown"),
        ("signed.tif", saver(GREY.astype(np.float32) / 128 - 1), "range is unknown"),
        ("nan.tif", saver(np.full((4, 4), np.nan, np.float32)), "range is unknown"),
        ("8 in 32 bits.tif", saver(GREY.astype(np.int32)), "range is unknown"),
        ("8 in 16 bits.png", saver(GREY.astype(np.uint16)), "range is unknown"),
        ("12 in 16 bits.png", saver(GREY.astype(np.uint16) * 16), "range is unknown"),
        ("14 in 16 bits.png", saver(GREY.astype(np.uint16) * 64 + 63), "range is unknown"),
        ("8 in 48 bits.png", lambda path: deep_colour(path, RGB), "range is unknown"),
        (
            "stack.tif",
            saver(GREY, save_all=True, append_images=[Image.new("L", (20, 12))]),
            "frames",
        ),
        ("sketch.png", saver(np.dstack([0 * RGB, GREY])), "alpha channel"),
        ("empty.png", lambda path: Path(path).write_bytes(b""), "cannot read"),
    ],
)
def test_an_ambiguous_image_is_refused_by_name(name, save, cause):
    save(name)
    with pytest.raises(ValueError, match=f"{name}.*{cause}|{cause}.*{name}"):
        images.read_rgb(name)


def test_a_truncated_image_is_refused():
    Image.fromarray(RGB).save(path := Path("a.png"))
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match="a.png.*truncated"):
        images.read_rgb("a.png")


def test_whatever_pillow_reads_is_read_and_the_rest_is_counted(capsys):
    for name in ("a.jfif", "b.jpe", "c.avif", "d.JPG"):
        write_image(f"set/cat/{name}")
    for name in ("e.heic", "notes.txt", "no suffix"):
        Path(f"set/cat/{name}").write_text("")
    assert pixels(readers.from_folder(Path("set"))).shape == (4, 32, 32, 3)
    assert "left out 3 of the files" in capsys.readouterr().err


@given(st.integers(33, 90), st.integers(20, 90))
def test_photographs_get_timms_and_the_papers_preprocessing(width, height):
    array = np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8)
    timms = create_transform(32, crop_pct=0.9, interpolation="bicubic").transforms[:2]
    papers = transforms.Resize(256), transforms.CenterCrop(224)
    for steps, taken in (
        (timms, Input(32, *NORMALIZE["none"], "bicubic", 0.9)),
        (papers, Input(224, *NORMALIZE["none"], "bilinear", 0.875, cropped=0)),
    ):
        assert np.array_equal(taken.fit(array), transforms.Compose(steps)(Image.fromarray(array)))


def test_an_images_input_does_not_depend_on_its_batch():
    taken = Input(12, *NORMALIZE["half"], crop=0.75)
    batch = [taken.fit(image) for image in (RGB[:, :12], RGB[:6, :6], RGB, RGB[:6, 6:12])]
    assert np.array_equal(batch[0], RGB[:, :12])  # cropped already
    assert all(
        x.equal(taken.batch([one])[0]) for x, one in zip(taken.batch(batch), batch, strict=True)
    )


def test_lists_may_have_a_bom_crlf_and_blank_lines():
    (path := Path("ids.txt")).write_bytes(b"\xef\xbb\xbfa b\r\n\r\n c \r\nd")
    assert readers.lines(path) == ["a b", "c", "d"]
    path.write_text("a", "utf-16")
    with pytest.raises(ValueError, match="ids.txt is not UTF-8"):
        readers.lines(path)


def test_cifar_c_severities_and_faults(tmp_path):
    def read(**options):
        return data.cifar_c(tmp_path, "cifar10", Selection(["fog"], (2,), **options))

    stacked = np.arange(10, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    np.save("labels.npy", np.arange(10, dtype=np.uint8))
    np.save(path := tmp_path / "fog.npy", stacked)
    (domain,) = read(cap=3)
    assert pixels(domain)[:, 0, 0, 0].tolist() == domain.labels.tolist() == [2, 3]
    with pytest.raises(ValueError, match="3 images were asked for, but fog has only 2"):
        read(images=3)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="fog.npy, which is truncated"):
        read()
    for wrong in (stacked[:5], stacked.transpose(0, 3, 1, 2)):
        np.save(path, wrong)
        with pytest.raises(ValueError, match="fog.npy has shape"):
            read()


@pytest.mark.parametrize(
    "more",
    [
        {"labels": [1, 0], "classes": ["cat", "dog"]},
        {"labels": [[1.0], [0.0]], "class_names": [b"cat", b"dog"]},
        {"labels": [True, False], "label_names": ["cat", "dog"]},
        {"labels": ["dog", "cat"]},
    ],
)
def test_an_npzs_labels_may_be_saved_in_several_ways(more):
    np.savez_compressed("set.npz", images=np.stack([RGB, 0 * RGB]), **more)
    domain = readers.from_npz(Path("set.npz"))
    named = {domain.classes[k]: x.any() for k, x in zip(domain.labels, pixels(domain), strict=True)}
    assert named == {"dog": True, "cat": False}


@pytest.mark.parametrize(
    "saved, cause",
    [
        ({"images": RGB[None], "targets": [0]}, "needs the arrays images and labels"),
        ({"images": RGB[None] / 255, "labels": [0]}, "expected uint8"),
        ({"images": RGB.T[None], "labels": [0]}, "expected uint8"),
        ({"images": RGB[None], "labels": [[0, 1]]}, "1 images need as many"),
        ({"images": RGB[None], "labels": [-1]}, "class numbers from 0"),
        ({"images": RGB[None], "labels": [0.5]}, "class numbers from 0"),
        ({"images": RGB[None], "labels": [1], "classes": ["cat"]}, "names 1 classes"),
        ({"images": RGB[None], "labels": np.array(["cat"], object)}, "Object arrays"),
    ],
)
def test_a_wrong_npz_names_the_cause(saved, cause):
    np.savez("set.npz", **saved)
    with pytest.raises(ValueError, match=f"set.npz.*{cause}"):
        readers.from_npz(Path("set.npz"))


def test_a_set_stored_by_class_is_interleaved():
    labels = np.arange(40, dtype=np.uint8) // 10
    np.savez("set.npz", images=np.tile(labels[:, None, None, None], (2, 2, 3)), labels=labels)
    domain = readers.from_npz(Path("set.npz")).take(slice(10))
    assert len(set(domain.labels)) > 2
    assert pixels(domain)[:, 0, 0, 0].tolist() == domain.labels.tolist()


def scene(labels, classes, name="a.PNG"):
    """The label map as it is read back beside a 20 x 12 image."""
    write_image("images/a.JPG", RGB)
    Path("labels").mkdir(exist_ok=True)
    (labels if isinstance(labels, Image.Image) else Image.fromarray(labels)).save(f"labels/{name}")
    domain = readers.scene_folder(Path.cwd(), classes)
    return domain.example(0, np.asarray)[1]


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def test_label_maps_keep_their_numbers():
    labels = np.where(GREY > 200, 255, GREY % 19).astype(np.uint8)
    coloured = with_palette(labels, np.random.RandomState(0).bytes(768))
    optimised = with_palette(
        255 - labels, np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes()
    )
    for saved in (coloured, optimised, np.dstack([labels] * 3), labels.astype(np.uint16)):
        assert np.array_equal(scene(saved, 19), labels)
    assert scene(labels[::2, ::2], 19).shape == (6, 10)
    for saved, classes, cause in (
        (labels, 11, "a.PNG has labels beyond"),
        (labels.astype(np.uint16) + 256, 19, "a.PNG has labels beyond"),
        (coloured.convert("RGB"), 19, "a.PNG holds colours"),
        (labels.T, 19, "a.JPG is 20x12, its labels 12x20"),
    ):
        with pytest.raises(ValueError, match=cause):
            scene(saved, classes)
    with pytest.raises(ValueError, match="have one stem"):
        scene(labels, 19, "a.bmp")
    Path("labels/a.PNG").unlink(), Path("labels/a.bmp").unlink()
    with pytest.raises(ValueError, match="a.jpg is a JPEG"):
        scene(labels, 19, "a.jpg")
    Path("labels/a.jpg").unlink()
    with pytest.raises(ValueError, match="a.JPG has no label map"):
        scene(labels, 19, "b.png")


def test_a_two_class_mask_has_a_foreground_however_it_is_saved():
    mask = (GREY > 128).astype(np.uint8)
    for saved in (mask, 255 * mask, mask.astype(bool), np.dstack([255 * mask] * 3)):
        assert np.array_equal(scene(saved, 2), mask)
    partly = np.where(GREY > 200, 255, mask).astype(np.uint8)
    assert np.array_equal(scene(partly, 2), partly)
    with pytest.raises(ValueError, match="only 0 and 255"):
        scene(255 * mask, 19)


def test_generated_pixels_depend_only_on_the_image():
    clean = generated.demo(120, seed=0)
    whole, part = (
        generated.corrupted(d, "snow", 3, np.asarray) for d in (clean, clean.take(slice(100)))
    )
    assert np.array_equal(pixels(whole)[:100], pixels(part))
    assert not np.array_equal(pixels(whole), pixels(clean))


NAMES = "abcdefghij"[:CLASSES]


def test_folders_and_arrays_score_alike_as_domains_and_as_the_probe(model):
    write_npz("all/arrays.npz"), write_folder("all/folder", NAMES)
    for probe in ("all/folder", "all/arrays.npz"):
        eval_own.main(["all", *model, *SOURCE, "--probe", probe])
    eval_own.main(["all/arrays.npz", *model, *SOURCE, "--probe", "all/folder"])
    found = [score for result in results() for score in scores(result)]
    assert found == pytest.approx([plain_error(*arrays())] * 10)


def test_a_folder_of_classes_is_never_taken_for_unlabelled_domains(model):
    write_folder("set", NAMES)
    assert "classes or domains; give --classes" in failure(eval_own.main, "set", *model)
    Path("names.txt").write_text("\n".join(NAMES))
    write_folder("nested", [f"{name}/images" for name in NAMES])
    for folder in ("set", "nested"):
        eval_own.main([folder, *model, *SOURCE, "--classes", "names.txt"])
    assert list(map(scores, results())) == [pytest.approx([plain_error(*arrays())])] * 2


def test_no_domain_or_image_vanishes(refused, run, capsys):
    write_image("domains/stray.png")
    run(*SOURCE)
    assert "left out 1 of the files, which are in no domain" in capsys.readouterr().err
    write_folder("domains/fog", NAMES)
    assert "two domains named fog" in refused()
    Path("domains/fog.npz").unlink(), write_image("domains/fog/loose.png")
    assert "loose.png lies beside the class folders" in refused()
    write_image("bare/a.png")
    assert "has no labels" in refused("--only", "snow", "--probe", "bare")
