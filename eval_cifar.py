"""CIFAR-10-C and CIFAR-100-C (Table II of MoASE++, Table 2 of D-Align).

python eval_cifar.py --method moasepp                     a built-in demo, if there is no data
python eval_cifar.py --method moasepp dalign --download   CIFAR-10-C with a small model
python eval_cifar.py --preset paper --download            the paper's protocol; needs a GPU
"""

from ctta_eval import cli

PRESETS: cli.Presets = {
    "quick": {
        "method": ["moasepp"], "recipe": "stable", "images": 1000, "batch_size": 40,
        "model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "size": 96,
    },
    "paper": {
        "method": ["moasepp"], "recipe": "paper", "images": 10_000, "batch_size": 40,
        "model": "vit_base_patch16_384", "size": 384, "normalize": "none",
        "batch_sizes": {"dalign": 20, "cora": 20, "rem": 20},
    },
}  # fmt: skip


def main(argv: list[str] | None = None) -> None:
    flags = cli.parser(__doc__, PRESETS)
    flags.add_argument("--dataset", choices=["cifar10", "cifar100"], default="cifar10")
    flags.add_argument(
        "--train", type=cli.existing, help="clean images to train the source model on"
    )
    cli.main(flags, "cifar", argv)


if __name__ == "__main__":
    main()
