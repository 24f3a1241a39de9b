"""ImageNet-C and ImageNet-3DCC (Tables II and V of MoASE++, Table 1 of D-Align).

python eval_imagenet.py --method dalign --data-dir ImageNet-C   whatever of it is on disk
python eval_imagenet.py --method dalign --clean imagenet/val    our corruptions of clean images
python eval_imagenet.py --preset paper --download               the papers' protocol; needs a GPU
"""

from ctta_eval import cli

PRESETS: cli.Presets = {
    "quick": {
        "method": ["moasepp"], "recipe": "stable", "images": 300, "batch_size": 30,
        "model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    },
    "paper": {  # as published: no normalisation, and a second resize and crop
        "method": ["moasepp"], "recipe": "paper", "images": 5000, "batch_size": 16,
        "model": "vit_base_patch16_224.augreg_in21k_ft_in1k", "normalize": "none",
        "batch_sizes": {"dalign": 30, "cora": 30, "rem": 50, "roid": 64},
    },
}  # fmt: skip


def main(argv: list[str] | None = None) -> None:
    flags = cli.parser(__doc__, PRESETS)
    flags.add_argument("--dataset", choices=["imagenet-c", "imagenet-3dcc"], default="imagenet-c")
    flags.add_argument("--ids", type=cli.existing, help="text file of <wnid>/<image> lines to use")
    cli.main(flags, "imagenet", argv)


if __name__ == "__main__":
    main()
