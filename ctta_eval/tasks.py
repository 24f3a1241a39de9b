"""Each benchmark's model and domains: where they are found, fetched or made."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo
from torchvision import datasets

import data
from ctta_eval import files, generated, models, task, train, zero_shot
from ctta_eval.task import Task
from data import Domain

ZENODO = "https://zenodo.org/records"
CIFAR_C = {  # name, archive, md5, and the Drive id of ViDA's checkpoint, which the papers use
    "cifar10": ("CIFAR-10-C", f"{ZENODO}/2535967/files/CIFAR-10-C.tar",
                "56bf5dcef84df0e2308c6dcbcbbd8499", "1pAoz4Wwos74DjWPQ5d-6ntyjQkmp9FPE"),
    "cifar100": ("CIFAR-100-C", f"{ZENODO}/3555552/files/CIFAR-100-C.tar",
                 "11f0ed0f1191edbf9fa23466ae6021d3", "1yRekkpkIdwX_LFsOh4Ba9ndaECnY-UC-"),
}  # fmt: skip
DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
CIFAR = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
IMAGENET_C = {  # archive: md5, and its corruptions
    "noise": ("e80562d7f6c3f8834afb1ecf27252745", data.CORRUPTIONS[:3]),
    "blur": ("2d8e81fdd8e07fef67b9334fa635e45c", data.CORRUPTIONS[3:7]),
    "weather": ("33ffea4db4d93fe4a428c40a6ce0c25d", data.CORRUPTIONS[7:11]),
    "digital": ("89157860d7b10d5797849337ca2e5c03", data.CORRUPTIONS[11:]),
}
IMAGENET_3DCC = (
    "near_focus", "far_focus", "bit_error", "color_quant", "flash", "fog_3d", "h265_abr",
    "h265_crf", "iso_noise", "low_light", "xy_motion_blur", "z_motion_blur",
)  # fmt: skip
EPFL = "https://datasets.epfl.ch/3dcc/imagenet_3dcc"
IDS = (
    "https://raw.githubusercontent.com/RobustBench/robustbench/master/robustbench/helper_files/"
    "imagenet_test_image_ids.txt",
    "8de8bbba2cf05cb54190e49247375985",
)
PAPER_IDS = "794d3559f2cf3680"  # data.digest of that list, however it was saved
DOMAINBED = "https://github.com/facebookresearch/DomainBed"
VISDA = "https://github.com/VisionLearningGroup/taskcv-2017-public"
CLIP_FOLDERS = {  # name, where to get it, and its domains
    "visda": ("VisDA-C", VISDA, ["train", "validation"]),
    "officehome": ("OfficeHome", DOMAINBED, ["Art", "Clipart", "Product", "Real_World"]),
    "pacs": ("PACS", DOMAINBED, ["art_painting", "cartoon", "photo", "sketch"]),
    "vlcs": ("VLCS", DOMAINBED, ["Caltech101", "LabelMe", "SUN09", "VOC2007"]),
}  # fmt: skip
CIFAR10_NAMES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)


def missing(name: str, args: Namespace, remedy: str, tree: str) -> ValueError:
    return ValueError(f"found no {name} in {task.data_dir(args)}. {remedy}. Expected: {tree}")


def clean_cifar(
    root: Path, dataset: str, train: bool, download: bool
) -> tuple[Domain, list[str]] | None:
    """torchvision's CIFAR and its class names, if it is under `root`."""
    kind = CIFAR[dataset]
    if download and not data.locate(root, kind.base_folder):
        files.download_archive(kind.url, root / f"{dataset}-clean", kind.tgz_md5)
    parent = root.parent if root.name == kind.base_folder else data.locate(root, kind.base_folder)
    if parent is None:
        return None
    try:
        images = kind(parent, train)
    except RuntimeError as error:
        raise ValueError(f"{parent / kind.base_folder} is incomplete or damaged") from error
    return data.from_arrays(
        dataset, lambda: images.data, np.array(images.targets), parent
    ), images.classes


def find_cifar_c(args: Namespace) -> Path | None:
    (name, url, md5, _), root = CIFAR_C[args.dataset], task.data_dir(args)
    root = root / name if (root / name).is_dir() else root
    folder = data.locate(root, "labels.npy")
    if folder and folder.name in {other[0] for other in CIFAR_C.values()} - {name}:
        folder = None
    if folder is None and args.download:
        return data.locate(
            files.download_archive(url, task.data_dir(args) / name, md5), "labels.npy"
        )
    return folder


def cifar_source(
    args: Namespace, device: torch.device, names: list[str], images: Domain | None
) -> models.Source:
    """The given model; else the papers' checkpoint; else a ViT that we fine-tune on `images`."""
    if args.checkpoint or not timm.is_model(args.model):
        return task.load_model(args)
    if args.preset == "paper" and not args.train:
        args.checkpoint = files.home() / "models" / f"vida_{args.dataset}.t7"
        if args.download:
            files.download(
                DRIVE + CIFAR_C[args.dataset][3], args.checkpoint, check=models.read_checkpoint
            )
        if not args.checkpoint.exists():
            raise ValueError(
                "the paper preset needs the papers' checkpoint: add --download or --checkpoint"
            )
        return task.load_model(args)
    if args.train:
        blank = models.Source(torch.nn.Identity(), args.model, args.size, (), ())
        images = task.read_sets([args.train], names, blank)[0]
    elif images is None:
        roots = filter(None, [args.clean, task.data_dir(args)])
        found = next(filter(None, (clean_cifar(r, args.dataset, True, False) for r in roots)), None)
        found = found or clean_cifar(files.home() / "data", args.dataset, True, args.download)
        if not found:
            raise ValueError("a source model is needed: add --download, --train or --checkpoint")
        images = found[0]
    if images.labels.min() < 0:
        raise ValueError(f"{args.train} needs a folder for each class")
    classes = len(names) or int(images.labels.max()) + 1
    return models.load("", train.source_checkpoint(args.model, images, classes, args.size, device))


def cifar(args: Namespace, device: torch.device) -> Task:
    name, usual = CIFAR_C[args.dataset][0], int(args.dataset.removeprefix("cifar"))
    stock = (
        args.clean and args.clean.is_dir() and clean_cifar(args.clean, args.dataset, False, False)
    )
    own = (
        []
        if stock
        else [args.clean]
        if args.clean
        else task.domain_paths(args)
        if args.domains
        else []
    )
    names = list(task.class_names([*own, *filter(None, [args.train])], args))
    training, last_word = None, ""
    if stock:
        domains, title = task.corruptions(stock[0], args), task.generated_title(stock[0].name, args)
    elif own:
        pass  # read below, at the model's size
    elif folder := find_cifar_c(args):
        chosen = task.choose(data.CORRUPTIONS, args)
        domains = task.by_severity(lambda severity: data.cifar_c(folder, severity, chosen), args)
        title = name + task.severity_note(args)
    elif args.preset == "quick" and not (
        args.given & {"data_dir", "dataset", "train"}
        or args.checkpoint
        or not timm.is_model(args.model)
    ):
        args.images = args.images if "images" in args.given else 400
        args.size = args.size if "size" in args.given else 64
        training, domains = (
            generated.demo(3000, seed=0),
            task.corruptions(generated.demo(args.images or 400, seed=1), args),
        )
        title = f"DEMO, not {name}: {task.generated_title('drawn shapes', args)}"
        last_word = (
            f"That was a demo. For {name} (a 3 GB download): python eval_cifar.py --download"
        )
        print(title, flush=True)
    else:
        raise missing(name, args, "Add --download", f"{name}/{{labels,gaussian_noise,...}}.npy")
    source = cifar_source(args, device, names, training)
    if own:
        domains, title = task.own_images(args, source, names)
    return task.checked(
        Task(source, domains, source.classes(), title, last_word=last_word), args, usual, names
    )


def imagenet_folders(args: Namespace, name: str) -> dict[str, Path]:
    """Each corruption's folder, with or without the archives' `noise/`, `blur/` level."""
    root, official = task.data_dir(args), args.dataset == "imagenet-c"
    wanted = task.choose(data.CORRUPTIONS if official else IMAGENET_3DCC, args)
    archives = {
        c: (f"{ZENODO}/2235448/files/{a}.tar", a, md5)
        for a, (md5, part) in IMAGENET_C.items()
        for c in part
    }
    found = {}
    for corruption in wanted:
        base = root / name if (root / name).is_dir() else root
        markers = [f"{corruption}/{severity}" for severity in range(1, 6)]
        parent = data.locate(base, *markers)
        if parent is None and args.download:
            url, part, md5 = archives.get(
                corruption, (f"{EPFL}/{corruption}.tar.gz", corruption, "")
            )
            target = base if root.name == name else root / name
            parent = data.locate(files.download_archive(url, target / part, md5), *markers)
        if parent:
            found[corruption] = parent / corruption
        elif args.only or args.preset == "paper":
            raise missing(
                corruption, args, "Add --download", f"{name}/{corruption}/5/<wnid>/*.JPEG"
            )
    if not found:
        raise missing(
            name,
            args,
            "Add --download, or use --clean FOLDER",
            f"{name}/<corruption>/5/<wnid>/*.JPEG",
        )
    return found


def imagenet(args: Namespace, device: torch.device) -> Task:
    wnids = ImageNetInfo().label_names()
    if args.clean or args.domains:
        names = task.class_names(
            [args.clean] if args.clean else task.domain_paths(args), args, wnids
        )
        source = task.load_model(args)
        domains, title = task.own_images(args, source, names)
        labelled = any(
            path.is_dir() for path in ([args.clean] if args.clean else task.domain_paths(args))
        )
        return task.checked(
            Task(source, domains, source.classes(), title), args, 1000, names if labelled else ()
        )
    name, paper = (
        {"imagenet-c": "ImageNet-C", "imagenet-3dcc": "ImageNet-3DCC"}[args.dataset],
        args.preset == "paper",
    )
    folders = imagenet_folders(args, name)
    if paper and not args.ids:
        args.ids = files.home() / "imagenet_test_image_ids.txt"
        if not (args.download or args.ids.exists()):
            raise ValueError(
                "the paper preset needs RobustBench's 5,000 ids: add --download or --ids FILE"
            )
        files.download(IDS[0], args.ids, IDS[1])
    ids, source = data.lines(args.ids) if args.ids else [], task.load_model(args)
    if args.ids and not ids:
        raise ValueError(f"{args.ids} lists no images")
    if paper and data.digest(ids) == PAPER_IDS:
        args.given.discard("ids")
    source = replace(source, crop=0.875, interpolation="bilinear") if paper else source
    shape = data.fit(224, source.crop, source.interpolation, always=paper)
    names = task.class_names([], args, wnids)
    domains = task.by_severity(
        lambda s: [data.imagenet_c(f, s, names, ids, shape) for f in folders.values()], args
    )
    title = f"the {name} folder{task.severity_note(args)}"
    return task.checked(Task(source, domains, source.classes(), title), args, 1000, names)


def acdc(args: Namespace, device: torch.device) -> Task:
    root = data.locate(task.data_dir(args), "rgb_anon")
    if not (root or args.clean or args.domains):
        tree = "ACDC/{rgb_anon,gt}/{fog,night,rain,snow}/train/<sequence>/*.png"
        raise missing(
            "ACDC", args, "Register and download it at https://acdc.vision.ee.ethz.ch", tree
        )
    if args.stream == "sorted" or args.predictions:
        raise ValueError("--stream sorted and --predictions are for classification")
    if args.train:
        classes = len(data.lines(args.classes)) if args.classes else 19
        name = args.model if "model" in args.given else args.encoder
        images = data.scene_folder(args.train, classes)
        args.checkpoint = train.source_checkpoint(name, images, classes, args.size, device)
    source = task.load_model(args, dense=True)
    classes = source.classes()
    if args.clean:
        domains = task.corruptions(data.scene_folder(args.clean, classes), args)
        title = task.generated_title(args.clean.name, args)
    elif args.domains:
        single = (args.domains / "images").is_dir()
        scenes = [
            data.scene_folder(p, classes)
            for p in ([args.domains] if single else task.domain_paths(args))
        ]
        domains, title = task.as_they_are(scenes, args), f"your domains in {args.domains.name}"
    else:
        if classes != 19:
            raise ValueError(f"{source.name} has {classes} classes, but ACDC has 19")
        conditions = task.choose(["fog", "night", "rain", "snow"], args)
        scenes = [data.acdc(root, condition, 19) for condition in conditions if root]
        domains, title = task.as_they_are(scenes, args), "ACDC"
    return task.checked(Task(source, domains, classes, title, "mIoU"), args, classes)


def clip(args: Namespace, device: torch.device) -> Task:
    root, arrays = task.data_dir(args), None
    paths: list[Path] = []
    if args.folder or args.clean or args.domains:
        paths = task.domain_paths(args) if args.domains else [args.folder or args.clean]
        title = f"your images in {(args.domains or paths[0]).name}"
    elif args.dataset in CLIP_FOLDERS:
        title, url, parts = CLIP_FOLDERS[args.dataset]
        if not (folder := data.locate(root, parts[-2 if args.dataset == "officehome" else -1])):
            raise missing(
                title, args, f"Get it through {url}", f"{title}/{{{','.join(parts)}}}/<class>/*.jpg"
            )
        spaced = {part: folder / part.replace("_", " ") for part in task.choose(parts, args)}
        paths = [path if path.is_dir() else folder / part for part, path in spaced.items()]
    elif args.dataset == "cifar10.1":
        title, stem = "CIFAR-10.1", "cifar10.1_v6"
        if not (folder := data.locate(root, f"{stem}_data.npy")):
            remedy = "Get it from https://github.com/modestyachts/CIFAR-10.1"
            raise missing(title, args, remedy, f"CIFAR-10.1/{stem}_{{data,labels}}.npy")
        images, labels = (
            data.load_array(folder / f"{stem}_{part}.npy") for part in ("data", "labels")
        )
        arrays = (
            data.interleaved(data.from_arrays(args.dataset, lambda: images, labels, folder)),
            list(CIFAR10_NAMES),
        )
    else:
        title = args.dataset.replace("cifar", "CIFAR-")
        if not (arrays := clean_cifar(root, args.dataset, False, args.download)):
            raise missing(title, args, "Add --download", f"{CIFAR[args.dataset].base_folder}/")
    if not (names := task.class_names(paths, args, arrays[1] if arrays else ())):
        raise ValueError("CLIP needs class names: give folders of classes, or --classes FILE")
    source = zero_shot.load(
        args.model, names, data.lines(args.templates) if args.templates else zero_shot.TEMPLATES
    )
    if args.clean:
        domains, title = task.own_images(args, source, names)
    else:
        domains = task.as_they_are(
            [arrays[0]] if arrays else task.read_sets(paths, names, source), args
        )
    return task.checked(
        Task(source, domains, len(names), title, "accuracy"), args, len(names), names
    )
