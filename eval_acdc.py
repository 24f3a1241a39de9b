"""Segmentation: Cityscapes to ACDC (Tables III, IV and VI to VIII of MoASE++).

python eval_acdc.py --data-dir ACDC                      SegFormer-B0 at low resolution
python eval_acdc.py --data-dir ACDC --preset paper       the paper's protocol; needs a GPU
python eval_acdc.py --train day --domains conditions     your own scenes, with a small ViT
"""

from ctta_eval import cli

PRESETS: cli.Presets = {
    "quick": {
        "method": ["moasepp"], "recipe": "stable", "images": 200, "batch_size": 1, "size": 240,
        "model": "nvidia/segformer-b0-finetuned-cityscapes-1024-1024",
    },
    "paper": {
        "method": ["moasepp"], "recipe": "paper", "rounds": 3, "batch_size": 1, "size": 540,
        "model": "nvidia/segformer-b5-finetuned-cityscapes-1024-1024",
    },
}  # fmt: skip


def main(argv: list[str] | None = None) -> None:
    flags = cli.parser(__doc__, PRESETS)
    flags.add_argument("--train", type=cli.existing, help="scenes to train a ViT source model on")
    flags.set_defaults(dataset="acdc", encoder="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    cli.main(flags, "acdc", argv)


if __name__ == "__main__":
    main()
