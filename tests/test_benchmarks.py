"""Each script on files built in its data set's layout."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import data
import eval_acdc
import eval_cifar
import eval_clip
import eval_imagenet
from ctta_eval import benchmark, generated, tasks, zero_shot
from tests.conftest import failure, results, tiny_flags, tiny_state
from tests.test_api import segformer

SOURCE = ["--method", "source"]


def write_image(path, size=(32, 32), seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size, 3), np.uint8)).save(path)


def write_cifar_c(folder):
    Path(folder).mkdir(parents=True)
    for seed, name in enumerate(data.CORRUPTIONS):
        np.save(f"{folder}/{name}.npy", generated.demo(20, seed).read(np.arange(20)))
    np.save(f"{folder}/labels.npy", np.tile(np.arange(4, dtype=np.uint8), 5))


def test_cifar_c_is_found_from_its_folder_or_its_parent():
    write_cifar_c("sets/CIFAR-10-C"), write_cifar_c("sets/CIFAR-100-C")
    for folder in ("sets", "sets/CIFAR-10-C"):
        eval_cifar.main([*tiny_flags(), *SOURCE, "--data-dir", folder])
    (result,) = results()
    assert [c["domain"] for c in result["columns"]] == list(data.CORRUPTIONS)
    wrong = ["--data-dir", "sets/CIFAR-10-C", "--dataset", "cifar100"]
    assert "found no CIFAR-100-C" in failure(eval_cifar.main, *tiny_flags(100), *wrong)
    eval_cifar.main(
        [
            *tiny_flags(100),
            *SOURCE,
            *wrong,
            "--data-dir",
            "sets",
            "--stream",
            "gradual",
            "--only",
            "fog",
            "--out",
            "b",
        ]
    )
    assert results("b")[0]["columns"][0]["images"] == 9 * 4


@pytest.mark.parametrize(
    "flags", [["--preset", "paper"], ["--data-dir", "."], ["--dataset", "cifar100"]]
)
def test_only_the_bare_command_falls_back_to_the_demo(flags):
    assert "Add --download" in failure(eval_cifar.main, *flags)


def test_the_demo_says_what_it_is(monkeypatch, capsys):
    torch.save(tiny_state(), "tiny.pt")
    source = tasks.models.load("test_vit", Path("tiny.pt"), normalize="half")
    monkeypatch.setattr(tasks, "cifar_source", lambda *_: source)
    eval_cifar.main([*SOURCE, "--images", "30"])
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("DEMO, not CIFAR-10-C") and last.endswith("--download")
    assert results()[0]["protocol"]["data"] == first


def test_folders_score_like_the_same_arrays():
    domain = generated.demo(40, seed=0)
    np.savez("set.npz", images=domain.read(np.arange(40)), labels=domain.labels)
    for i, label in enumerate(domain.labels):
        Path(f"set/c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(domain.read(i)).save(f"set/c{label}/{i}.png")
    Path("all").mkdir(), Path("set").rename("all/set")
    for path in ("set.npz", "all"):
        eval_cifar.main([*tiny_flags(), *SOURCE, "--domains", path])
    assert len(results()) == 2 and results()[0]["columns"] == results()[1]["columns"]
    write_image("all/set/c0/large.jpg", (50, 70))
    eval_cifar.main([*tiny_flags(), *SOURCE, "--domains", "all", "--out", "b"])
    assert results("b")[0]["columns"][0]["images"] == 41


@pytest.mark.parametrize(
    "dataset, names",
    [
        ("imagenet-c", ["noise/shot_noise", "weather/fog"]),
        ("imagenet-3dcc", ["near_focus", "flash"]),
    ],
)
def test_imagenet_labels_come_from_all_wnids(dataset, names):
    for name in names:
        for wnid in ("n01443537", "n15075141"):  # classes 1 and 999
            write_image(f"sets/extra/{name}/5/{wnid}/a.JPEG", (224, 224))
    flags = [
        *tiny_flags(1000),
        *SOURCE,
        "--data-dir",
        "sets/extra",
        "--dataset",
        dataset,
        "--ids",
        "ids.txt",
    ]
    Path("ids.txt").write_bytes(b"n15075141/a.JPEG\r\nn01443537/a.JPEG")
    eval_imagenet.main([*flags, "--predictions"])
    rows = [row.split(",") for row in next(Path("results").glob("*.csv")).read_text().split()[1:]]
    assert [(row[1], row[5]) for row in rows] == [
        (Path(n).name, y) for n in names for y in ("999", "1")
    ]
    assert "found no" in failure(eval_imagenet.main, *flags, "--preset", "paper")
    Path("ids.txt").write_text("n01443537/b.JPEG")
    assert "1 listed images are missing" in failure(eval_imagenet.main, *flags)


def test_acdc_in_its_own_layout(capsys):
    assert "acdc.vision.ee.ethz.ch" in failure(eval_acdc.main)
    for condition in ("fog", "night", "rain", "snow"):
        stem = f"{condition}/train/GOPR1/GOPR1_frame_000001"
        write_image(f"ACDC/rgb_anon/{stem}_rgb_anon.png", (72, 128))
        write_image(f"ACDC/rgb_anon/{stem}_rgb_ref_anon.png".replace("train", "train_ref"))
        write_image(f"ACDC/gt/{stem}_gt_labelIds.png")
        Image.fromarray(np.eye(72, 128, dtype=np.uint8) * 18).save(
            f"ACDC/gt/{stem}_gt_labelTrainIds.png"
        )
    config = segformer().config
    config.num_labels = 19
    transformers.SegformerForSemanticSegmentation(config).save_pretrained("b0")
    transformers.SegformerImageProcessor().save_pretrained("b0")
    flags = ["--data-dir", ".", "--model", "b0", "--size", "64"]
    eval_acdc.main([*flags, "--method", "tent", "cotta", "moasepp", "--rounds", "2", "--figures"])
    assert (
        all([c["images"] for c in r["columns"]] == [1] * 8 for r in results())
        and len(results()) == 4
    )
    printed = capsys.readouterr().out
    assert "moasepp (stable), round 2" in printed and "bicycle" in printed
    assert list(Path("results").glob("figures-*/scenes.png"))
    assert "dalign cannot segment" in failure(eval_acdc.main, *flags, "--method", "dalign")


def test_a_factory_model_on_a_users_scenes():
    Path("mine.py").write_text("from tests.test_api import Sam\ndef build(): return Sam()")
    write_image("scenes/dusk/images/a.jpg"), Path("scenes/dusk/labels").mkdir()
    Image.fromarray(np.eye(32, dtype=np.uint8)).save("scenes/dusk/labels/a.png")
    flags = ["--model", "mine.py:build", "--size", "32", "--normalize", "half"]
    eval_acdc.main([*flags, "--domains", "scenes"])
    eval_acdc.main([*flags, "--clean", "scenes/dusk", "--only", "fog"])
    assert sorted(r["columns"][0]["domain"] for r in results()) == ["dusk", "dusk", "fog", "fog"]


@pytest.fixture
def clip():
    """A small CLIP saved as transformers saves the real one."""
    letters = [*"abcdefghijklmnopqrstuvwxyz."]
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[]
    )
    shape = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = shape | {"vocab_size": 56, "bos_token_id": 54, "eos_token_id": 55, "pad_token_id": 55}
    config = transformers.CLIPConfig(
        text_config=text,
        vision_config=shape | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    model = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for part in (model, tokenizer, processor):
        part.save_pretrained("clip")
    return model, tokenizer, processor


def test_zero_shot_logits_equal_transformers_own(clip):
    model, tokenizer, processor = clip
    write_image("a.png", (32, 48))
    expected = processor(Image.open("a.png"), return_tensors="pt").pixel_values
    source = zero_shot.load("clip", ["cat", "a dog"], ["art of {}."])
    image = data.fit(source.size, source.crop, source.interpolation)(Image.open("a.png"))
    torch.testing.assert_close(
        x := source.pixels(torch.from_numpy(np.array(image)[None])), expected
    )
    output = model(
        **tokenizer(["art of cat.", "art of a dog.", "cat"], padding=True, return_tensors="pt"),
        pixel_values=x,
    )
    torch.testing.assert_close(source.model(x), output.logits_per_image[:, :2])
    mean = output.text_embeds[[0, 2]].mean(0)
    logit = model.logit_scale.exp() * output.image_embeds @ (mean / mean.norm())
    torch.testing.assert_close(
        zero_shot.load("clip", ["cat"], ["art of {}.", "{}"]).model(x)[:, 0], logit
    )


@pytest.mark.parametrize("dataset", tasks.CLIP_FOLDERS)
def test_clip_on_the_folder_data_sets(clip, dataset):
    flags, parts = (
        ["--model", "clip", "--dataset", dataset, "--data-dir", "sets"],
        tasks.CLIP_FOLDERS[dataset][2],
    )
    assert "Get it through https://" in failure(eval_clip.main, *flags)
    for part in parts:
        for seed, name in enumerate(("cat", "dog", "emu")):
            write_image(
                f"sets/{dataset}/{part.replace('Real_', 'Real ')}/{name}/a.jpg", (40, 50), seed
            )
    eval_clip.main([*flags, "--preset", "paper", "--method", "dalign", "tent"])
    assert [len(r["columns"]) for r in results()] == [len(parts)] * 3
    assert results()[0]["protocol"]["stream"] == "episodic"


def test_clip_on_cifar_10_1_and_on_any_folder(clip):
    np.save("cifar10.1_v6_data.npy", generated.demo(20, 0).read(np.arange(20)))
    np.save("cifar10.1_v6_labels.npy", np.arange(20, dtype=np.int32) // 2)
    eval_clip.main(
        [
            "--model",
            "clip",
            "--dataset",
            "cifar10.1",
            "--data-dir",
            ".",
            "--method",
            "dalign",
            "moasepp",
            "rem",
        ]
    )
    write_image("pets/cat/a.png"), write_image("pets/dog/a.png")
    eval_clip.main(["--model", "clip", "--folder", "pets", *SOURCE])
    assert sorted(r["columns"][0]["images"] for r in results()) == [2, 20, 20, 20, 20]


def test_torchvisions_cifar_as_a_clean_set(clip, monkeypatch):
    Path("cifar-10-batches-py").mkdir()
    images = generated.demo(10, 0).read(np.arange(10)).transpose(0, 3, 1, 2).reshape(10, -1)
    Path("cifar-10-batches-py/test_batch").write_bytes(
        pickle.dumps({"data": images, "labels": [*range(10)]})
    )
    Path("cifar-10-batches-py/batches.meta").write_bytes(
        pickle.dumps({"label_names": [*"abcdefghij"]})
    )
    flags = [*tiny_flags(), *SOURCE, "--clean", ".", "--only", "fog"]
    assert "incomplete or damaged" in failure(eval_cifar.main, *flags)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    eval_cifar.main(flags)
    eval_clip.main(["--model", "clip", "--data-dir", ".", *SOURCE])
    assert sorted(r["protocol"]["data"] for r in results()) == [
        "CIFAR-10",
        "generated corruptions of cifar10, severity 5",
    ]


def test_the_benchmark_prints_a_row_for_each_method(capsys):
    benchmark.main(
        [
            "--model",
            "test_vit",
            "--size",
            "32",
            "--batch-size",
            "2",
            "--steps",
            "1",
            "--method",
            "tent",
            "dalign",
        ]
    )
    benchmark.main(["--data", "--size", "32"])
    rows = {
        row.split("|")[1].strip(): row.split("|")[2]
        for row in capsys.readouterr().out.splitlines()
        if "|" in row
    }
    assert all(float(rows[name]) > 0 for name in ("source", "tent", "dalign (stable)", "fog"))
