"""Adapting CLIP's image encoder under a zero-shot head (Table 3 of D-Align).

python eval_clip.py --folder photos                            any folder of classes, continually
python eval_clip.py --preset paper --dataset pacs --data-dir PACS   WATT's episodic protocol
"""

from ctta_eval import cli

PRESETS: cli.Presets = {
    "quick": {
        "method": ["dalign"], "recipe": "stable", "images": 1000, "batch_size": 32,
        "model": "openai/clip-vit-base-patch32",
    },
    "paper": {
        "method": ["dalign"], "recipe": "paper", "stream": "episodic", "batch_size": 128,
        "model": "openai/clip-vit-base-patch32",
    },
}  # fmt: skip
DATASETS = ["cifar10", "cifar10.1", "cifar100", "visda", "officehome", "pacs", "vlcs"]


def main(argv: list[str] | None = None) -> None:
    flags = cli.parser(__doc__, PRESETS)
    flags.add_argument("--dataset", choices=DATASETS, default="cifar10")
    flags.add_argument("--folder", type=cli.existing, help="a folder of classes, in its place")
    flags.add_argument("--templates", type=cli.existing, help="text file of prompts, each with {}")
    cli.main(flags, "clip", argv)


if __name__ == "__main__":
    main()
