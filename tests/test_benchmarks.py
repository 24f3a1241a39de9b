"""Each script on files built in its data set's layout."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import data
import eval_acdc
import eval_cifar
import eval_clip
import eval_imagenet
from ctta_eval import benchmark, digests, experiment, generated, models, train, zero_shot
from ctta_eval.streams import Stream
from tests.conftest import SOURCE, failure, results, tiny_flags, write_image
from tests.test_users_models import segformer


def drawn(count, seed=0):
    domain = generated.demo(count, seed)
    return np.stack([domain.read(row) for row in domain.rows])


def write_cifar_c(folder):
    Path(folder).mkdir(parents=True)
    for seed, name in enumerate(data.CORRUPTIONS):
        np.save(f"{folder}/{name}.npy", drawn(20, seed))
    np.save(f"{folder}/labels.npy", np.tile(np.arange(4, dtype=np.uint8), 5))


@pytest.fixture
def planned(monkeypatch):
    """What a script would run: its task, and its runs by method."""

    def plan(script, *flags):
        script.main(list(flags))
        return handed[-1][0], {run.method: run for run in handed[-1][1]}

    handed = []
    monkeypatch.setattr(experiment, "conduct", lambda *values: handed.append(values))
    return plan


def test_cifar_c_is_found_from_its_folder_or_its_parent():
    write_cifar_c("sets/CIFAR-10-C"), write_cifar_c("sets/CIFAR-100-C")
    for folder in ("sets", "sets/CIFAR-10-C"):
        eval_cifar.main([*tiny_flags(), *SOURCE, "--data-dir", folder])
    (result,) = results()
    assert [c["domain"] for c in result["columns"]] == list(data.CORRUPTIONS)
    wrong = ["--data-dir", "sets/CIFAR-10-C", "--dataset", "cifar100"]
    assert "found no CIFAR-100-C" in failure(eval_cifar.main, *tiny_flags(100), *wrong)
    more = ["--data-dir", "sets", "--stream", "gradual", "--only", "fog", "--out", "b"]
    eval_cifar.main([*tiny_flags(100), *SOURCE, *wrong, *more])
    assert results("b")[0]["columns"][0]["images"] == 9 * 4


@pytest.mark.parametrize(
    "flags", [["--preset", "paper"], ["--data-dir", "."], ["--dataset", "cifar100"]]
)
def test_only_the_bare_command_falls_back_to_the_demo(flags):
    assert "Add --download" in failure(eval_cifar.main, *flags)


def test_the_demo_says_what_it_is(monkeypatch, capsys):
    tiny_flags()
    source = models.load(models.Choice("test_vit", Path("tiny.pt"), normalize="half"))
    monkeypatch.setattr(train, "source", lambda *_: source)
    eval_cifar.main([*SOURCE, "--images", "30"])
    first, caption, *_ = capsys.readouterr().out.splitlines()
    assert "demo" in first and "--download" in first and "DEMO, not CIFAR-10-C" in caption


@pytest.mark.parametrize(
    "script, more, sizes",
    [
        (eval_cifar, [], [4, 4, 40, 20, 200, 20, 40]),
        (eval_cifar, ["--dataset", "cifar100"], [50, 50, 50, 20, 200, 20, 40]),
        (eval_imagenet, [], [64, 64, 50, 50, 64, 30, 16]),
        (eval_imagenet, ["--batch-size", "16"], [16] * 7),
    ],
)
def test_paper_presets_run_in_fp32_at_the_published_batch_sizes(planned, script, more, sizes):
    np.savez("set.npz", images=drawn(10), labels=np.arange(10))
    flags = [*tiny_flags(), "--domains", "set.npz", "--preset", "paper", "--grid", "all"]
    _, runs = planned(script, *flags, *more)
    names = "tent", "cotta", "vida", "rem", "roid", "dalign", "moasepp"
    assert [runs[name].batch_size for name in names] == sizes
    assert {run.config.precision for run in runs.values()} == {"fp32"}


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
    flags = [*tiny_flags(1000), *SOURCE, "--data-dir", "sets/extra", "--dataset", dataset]
    flags += ["--ids", "ids.txt"]
    Path("ids.txt").write_bytes(b"n15075141/a.JPEG\r\nn01443537/a.JPEG")
    eval_imagenet.main([*flags, "--predictions"])
    rows = [row.split(",") for row in next(Path("results").glob("*.csv")).read_text().split()[1:]]
    assert [(row[1], row[5]) for row in rows] == [
        (Path(n).name, y) for n in names for y in ("999", "1")
    ]
    assert "found no" in failure(eval_imagenet.main, *flags, "--preset", "paper")
    Path("ids.txt").write_text("n01443537/b.JPEG")
    assert "1 listed images are missing" in failure(eval_imagenet.main, *flags)


def test_imagenets_paper_preset_is_the_published_protocol(planned, monkeypatch):
    for name in data.CORRUPTIONS:
        write_image(f"ImageNet-C/{name}/5/n01443537/a.JPEG", (224, 224))
    Path("ids.txt").write_text("n01443537/a.JPEG")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, depth=1))
    monkeypatch.setattr(eval_imagenet, "PAPER", replace(eval_imagenet.PAPER, images=1))

    def published(*more):
        flags = ["--preset", "paper", "--data-dir", ".", "--ids", "ids.txt"]
        task, _ = planned(eval_imagenet, *flags, *more)
        streams = Stream(), Stream(adapt_on=5), Stream(adapt_on=4)
        return [protocol["published"] for protocol in task.describe(streams)]

    assert published() == [None] * 3
    monkeypatch.setattr(data, "ROBUSTBENCH_LINES", digests.of(["n01443537/a.JPEG"]))
    assert published() == ["imagenet-c", "imagenet-c", None]
    assert published("--normalize", "half") == [None] * 3


def write_acdc(root):
    """One scene a condition, and a small SegFormer in the folder b0."""
    for condition in ("fog", "night", "rain", "snow"):
        stem = f"{condition}/train/GOPR1/GOPR1_frame_000001"
        write_image(f"{root}/ACDC/rgb_anon/{stem}_rgb_anon.png", (72, 128))
        write_image(
            f"{root}/ACDC/rgb_anon/{stem}_rgb_ref_anon.png".replace("/train/", "/train_ref/")
        )
        write_image(f"{root}/ACDC/gt/{stem}_gt_labelIds.png")
        Image.fromarray(np.eye(72, 128, dtype=np.uint8) * 18).save(
            f"{root}/ACDC/gt/{stem}_gt_labelTrainIds.png"
        )
    config = segformer().config
    config.num_labels = 19
    transformers.SegformerForSemanticSegmentation(config).save_pretrained("b0")
    transformers.SegformerImageProcessor().save_pretrained("b0")


def test_acdc_in_its_own_layout(capsys, monkeypatch):
    assert "acdc.vision.ee.ethz.ch" in failure(eval_acdc.main)
    write_acdc(".")
    flags = ["--data-dir", ".", "--model", "b0", "--size", "64"]
    eval_acdc.main([*flags, "--method", "tent", "cotta", "moasepp", "--rounds", "2", "--figures"])
    assert (
        all([c["images"] for c in r["columns"]] == [1] * 8 for r in results())
        and len(results()) == 4
    )
    printed = capsys.readouterr().out
    assert "MoASE++ (stable, ours), round 2" in printed and "bicycle" in printed
    assert list(Path("results").glob("figures-*/scenes.png"))
    assert "quoted" not in printed
    monkeypatch.setattr(eval_acdc, "PAPER", replace(eval_acdc.PAPER, model="b0"))
    monkeypatch.setattr(eval_acdc, "SCENES", 1), monkeypatch.setattr(eval_acdc, "HEIGHT", 64)
    eval_acdc.main([*flags, *SOURCE, "--rounds", "3"])
    assert "MoASE++, MoASE++ Table III (quoted)" in capsys.readouterr().out


def test_a_segmenter_is_trained_on_a_users_scenes(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **k: create(name, **k))
    halves = np.arange(48, dtype=np.uint8)[None].repeat(32, 0) // 24
    for i, mask in enumerate((halves, 1 - halves) * 6):
        write_image(f"day/images/{i}.png", np.dstack([255 * mask] * 3))
        write_image(f"day/labels/{i}.png", 255 * mask)
    Path("names.txt").write_text("dark\nbright")
    flags = ["--train", "day", "--domains", "day", "--classes", "names.txt", "--size", "32"]
    eval_acdc.main([*flags, "--model", "test_vit", *SOURCE])
    (result,) = results()
    assert result["protocol"]["classes"] == ["dark", "bright"]
    assert min(result["columns"][0]["iou"]) > 50  # a guess gives 33


def test_a_factory_model_on_a_users_scenes():
    Path("mine.py").write_text("from tests.test_users_models import Sam\ndef build(): return Sam()")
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
    x = source.input.batch([source.input.fit(np.array(Image.open("a.png")))])
    torch.testing.assert_close(x, expected)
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


@pytest.mark.parametrize("dataset", ["visda", "officehome", "pacs", "vlcs"])
def test_clip_on_the_folder_data_sets(clip, dataset, monkeypatch, capsys):
    flags = ["--preset", "paper", "--model", "clip", "--dataset", dataset, "--data-dir", "sets"]
    title, counts = eval_clip.DATASETS[dataset]
    assert "Get it through https://" in failure(eval_clip.main, *flags)
    for part in counts:
        for name in ("cat", "dog", "emu"):
            write_image(f"sets/{dataset}/{part.replace('Real_', 'Real ')}/{name}/a.jpg", (40, 50))
    monkeypatch.setattr(eval_clip, "MODEL", "clip")
    eval_clip.main([*flags, "--grid", "all"])
    assert [[c["domain"] for c in r["columns"]] for r in results()] == [list(counts)] * 3
    assert results()[0]["protocol"]["stream"] == "episodic"
    assert "quoted" not in capsys.readouterr().out  # these are not all of its images
    monkeypatch.setitem(eval_clip.DATASETS, dataset, (title, dict.fromkeys(counts, 3)))
    eval_clip.main([*flags, *SOURCE])
    assert "quoted" in capsys.readouterr().out


def test_vlcs_as_its_original_archive_unpacks(clip, planned):
    for part in ("CALTECH", "LABELME", "PASCAL", "SUN"):
        for split in ("full", "train", "crossval", "test"):
            for number in range(5):
                write_image(f"VLCS/{part}/{split}/{number}/{split}_imgs_{number}.jpg")
    task, _ = planned(eval_clip, "--model", "clip", "--dataset", "vlcs", "--data-dir", ".")
    assert task.source.names == ("bird", "car", "chair", "dog", "person")
    assert [domain.name for domain in task.domains] == ["Caltech101", "LabelMe", "SUN09", "VOC2007"]
    for domain in task.domains:
        paths = [Path(domain.files[row]) for row in domain.rows]
        assert domain.labels.tolist() == [int(path.parent.name) for path in paths]
        assert sorted(path.parts[-3] for path in paths) == ["full"] * 5 + ["test"] * 5


def test_clip_follows_watts_rate_for_each_data_set(clip, planned):
    np.save("cifar10.1_v6_data.npy", drawn(10)), np.save("cifar10.1_v6_labels.npy", np.arange(10))
    write_image("PACS/sketch/dog/a.png")
    for more, rate in ((["cifar10.1"], 1e-3), (["pacs", "--only", "sketch"], 1e-4)):
        flags = ["--preset", "paper", "--grid", "all", "--model", "clip", "--data-dir", "."]
        _, runs = planned(eval_clip, *flags, "--dataset", *more)
        assert runs["tent"].config.lr == runs["dalign"].config.norm_lr == rate


def test_clip_on_cifar_10_1_and_on_any_folder(clip):
    np.save("cifar10.1_v6_data.npy", drawn(20))
    np.save("cifar10.1_v6_labels.npy", np.arange(20, dtype=np.int32) // 2)
    flags = ["--model", "clip", "--dataset", "cifar10.1", "--data-dir", "."]
    eval_clip.main([*flags, "--method", "dalign", "moasepp", "rem"])
    write_image("pets/cat/a.png"), write_image("pets/dog/a.png")
    eval_clip.main(["--model", "clip", "--folder", "pets", *SOURCE])
    assert sorted(r["columns"][0]["images"] for r in results()) == [2, 20, 20, 20, 20]


def test_torchvisions_cifar_as_a_clean_set(clip, monkeypatch):
    Path("cifar-10-batches-py").mkdir()
    images = drawn(10).transpose(0, 3, 1, 2).reshape(10, -1)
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
    flags = ["--model", "test_vit", "--size", "32", "--batch-size", "2", "--steps", "1"]
    benchmark.main([*flags, "--method", "tent", "dalign"])
    benchmark.main(["--data", "--size", "32"])
    rows = {
        row.split("|")[1].strip(): row.split("|")[2]
        for row in capsys.readouterr().out.splitlines()
        if "|" in row
    }
    assert all(float(rows[name]) > 0 for name in ("Source", "D-Align (stable, ours)", "fog"))


def test_the_benchmark_times_both_methods_on_clip(capsys):
    flags = ["--model", "clip-b32", "--size", "64", "--classes", "3", "--batch-size", "2"]
    benchmark.main([*flags, "--steps", "1", "--method", "moasepp", "dalign"])
    assert capsys.readouterr().out.count("(stable, ours)") == 2
