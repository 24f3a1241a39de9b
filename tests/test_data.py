"""Readers against files as people save them, and streams against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

import data
from ctta_eval import generated

GREY = np.random.RandomState(0).randint(0, 256, (12, 20), dtype=np.uint8)
RGB = np.stack([GREY] * 3, -1)


def pixels(domain):
    domain.prepare()
    return domain.read(np.arange(len(domain)))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


@pytest.mark.parametrize(
    "name, save",
    [
        ("grey.png", lambda p: Image.fromarray(GREY).save(p)),
        ("cmyk.TIF", lambda p: Image.fromarray(RGB).convert("CMYK").save(p)),
        ("rgba.PNG", lambda p: Image.fromarray(RGB).convert("RGBA").save(p)),
        ("palette é.png", lambda p: Image.fromarray(GREY).convert("P").save(p)),
        ("16 bit.png", lambda p: Image.fromarray(GREY.astype(np.uint16) * 257).save(p)),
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
    domain = data.from_folder(tmp_path, ["other", "caf\u00e9"], lambda image: image)
    assert np.array_equal(pixels(domain), RGB[None]) and domain.labels.tolist() == [1]


@given(st.integers(33, 90), st.integers(20, 90))
def test_photographs_get_timms_and_the_papers_preprocessing(width, height):
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8))
    own = transforms.Compose(
        create_transform(32, crop_pct=0.9, interpolation="bicubic").transforms[:2]
    )
    papers = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    assert np.array_equal(data.fit(32, 0.9)(image), own(image))
    assert np.array_equal(data.fit(224, 0.875, "bilinear", always=True)(image), papers(image))


def test_an_image_that_is_already_cropped_is_left_alone():
    image = Image.fromarray(RGB[:, :12])
    assert np.array_equal(data.fit(12, 0.875)(image), image)
    assert not np.array_equal(data.fit(12, 0.75, always=True)(image), image)


def test_lists_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    (path := tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfa b\r\n\r\n c \r\nd")
    assert data.lines(path) == ["a b", "c", "d"]
    path.write_text("a", "utf-16")
    with pytest.raises(ValueError, match="ids.txt is not UTF-8"):
        data.lines(path)


def test_bad_images_name_the_file(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="a.png.*megapixels"):
        patch.setattr(data, "MAX_PIXELS", 100)
        data.open_image(path, header_only=True)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match="a.png.*truncated"):
        data.read_rgb(path)


def test_cifar_c_severities_and_faults(tmp_path):
    images = np.arange(10, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    np.save(tmp_path / "labels.npy", np.arange(10, dtype=np.uint8))
    np.save(path := tmp_path / "fog.npy", images)
    (domain,) = data.cifar_c(tmp_path, 2, ["fog"])
    assert pixels(domain)[:, 0, 0, 0].tolist() == domain.labels.tolist() == [2, 3]
    with pytest.raises(ValueError, match="3 images were asked for, but fog has only 2"):
        domain.first(3)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="fog.npy, which is truncated"):
        data.cifar_c(tmp_path, 2, ["fog"])
    for wrong in (images[:5], images.transpose(0, 3, 1, 2)):
        np.save(path, wrong)
        with pytest.raises(ValueError, match="fog.npy has shape"):
            data.cifar_c(tmp_path, 2, ["fog"])


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"images": RGB[None]}, "labels"),
        ({"images": RGB[None] / 255, "labels": [0]}, "expected uint8"),
        ({"images": RGB[None], "labels": [0, 1]}, "1 images need as many"),
        ({"images": RGB[None], "labels": ["cat"]}, "class numbers"),
    ],
)
def test_a_wrong_npz_names_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ValueError, match=f"set.npz.*{cause}"):
        data.from_npz(tmp_path / "set.npz")


def test_a_set_stored_by_class_is_interleaved(tmp_path):
    labels = np.arange(40) // 10
    np.savez(
        tmp_path / "set.npz",
        images=np.zeros((40, 2, 2, 3), np.uint8) + labels.astype(np.uint8)[:, None, None, None],
        labels=labels,
    )
    domain = data.from_npz(tmp_path / "set.npz").first(10)
    assert (
        len(set(domain.labels)) > 2
        and pixels(domain)[:, 0, 0, 0].tolist() == domain.labels.tolist()
    )


def test_label_maps_keep_their_indices(tmp_path):
    for part in ("images", "labels"):
        (tmp_path / part).mkdir()
    labels = np.where(GREY > 200, 255, GREY % 19).astype(np.uint8)
    Image.fromarray(RGB).save(tmp_path / "images" / "a.JPG")
    with pytest.raises(ValueError, match="a.JPG has no label map"):
        data.scene_folder(tmp_path, 19)
    palette = Image.fromarray(labels)
    palette.putpalette(np.random.RandomState(0).bytes(768))
    for image in (
        palette,
        Image.fromarray(labels).convert("RGB"),
        Image.fromarray(labels.astype(np.uint16)),
    ):
        image.save(tmp_path / "labels" / "a.PNG")
        assert np.array_equal(data.scene_folder(tmp_path, 19).maps([0])[0], labels)
    with pytest.raises(ValueError, match="a.PNG has labels beyond"):
        data.scene_folder(tmp_path, 11).maps([0])
    palette.convert("RGB").save(tmp_path / "labels" / "a.PNG")
    with pytest.raises(ValueError, match="a.PNG holds colours"):
        data.scene_folder(tmp_path, 19).maps([0])


def test_generated_pixels_depend_only_on_the_image():
    clean = generated.demo(120, seed=0)
    whole, part = (generated.corrupted(d, "snow", 3) for d in (clean, clean.first(100)))
    assert np.array_equal(pixels(whole)[[99, 3]], part.read(np.array([99, 3])))
    assert not np.array_equal(pixels(whole), pixels(clean))


def numbered(name, number, count):
    """Each image's pixels say which domain and image it is."""
    images = np.zeros((count, 1, 1, 3), np.uint8)
    images[:, 0, 0, :2] = [(number, i) for i in range(count)]
    return data.from_arrays(name, lambda: images, (np.arange(count) * 7 + number) % 5, name)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 12), st.integers(0, 3),
    st.integers(1, 2),
)  # fmt: skip
@pytest.mark.parametrize("kind", ["continual", "reset", "episodic", "mixed", "sorted"])
def test_a_stream_gives_each_image_once_a_round(kind, sizes, batch, order, rounds):
    domains = [numbered(f"d{i}", i, size) for i, size in enumerate(sizes)]
    seen, resets, by_domain = [], 0, {}
    steps = list(data.stream(domains, batch, kind, order, rounds))
    for step, (images, labels) in data.prefetch(steps, data.load, 2):
        assert 0 < len(images) <= batch
        resets += step.reset
        for (number, i, _), label, which in zip(
            images[:, 0, 0].tolist(), labels, step.which, strict=True
        ):
            assert label == (i * 7 + number) % 5 and step.domains[which].name == f"d{number}"
            seen.append((step.round, number, i))
            by_domain.setdefault((step.round, number), []).append(label)
    expected = [(r + 1, d, i) for r in range(rounds) for d, n in enumerate(sizes) for i in range(n)]
    assert (seen if not order and kind not in ("mixed", "sorted") else sorted(seen)) == expected
    assert resets == {"reset": rounds * len(sizes), "episodic": len(steps)}.get(kind, 0)
    assert kind != "sorted" or all(labels == sorted(labels) for labels in by_domain.values())


def test_orders_freezing_and_the_probe():
    domains = [numbered(name, i, 4) for i, name in enumerate("abcdef")]
    first, again, other = (
        [s.domains[0].name for s in data.stream(domains, 4, order=o)] for o in (1, 1, 2)
    )
    assert first == again != other and sorted(first) == list("abcdef") != first
    assert len(set(next(data.stream(domains, 8, "mixed")).which)) > 2
    steps = data.stream(domains[:2], 4, adapt_on=1, probe=domains[2])
    assert [(s.domains[0].name, s.role) for s in steps] == [
        ("a", "adapt"), ("clean after a", "probe"), ("b", "frozen"), ("clean after b", "probe"),
    ]  # fmt: skip
