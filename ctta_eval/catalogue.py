"""The methods by name, and the papers' ablations as lists of (method, Config overrides)."""

from typing import Any

METHODS = {  # as a flag names them, and as a table does
    "source": "Source", "tent": "Tent", "cotta": "CoTTA", "vida": "ViDA", "rem": "REM",
    "roid": "ROID", "correction": "Correction alone", "cora": "CorA", "dalign": "D-Align",
    "moase": "MoASE", "moasepp": "MoASE++", "oracle": "Oracle",
}  # fmt: skip
DENSE = ("source", "tent", "cotta", "correction", "moase", "moasepp", "oracle")  # can segment
STABILISER = "skew_limit", "lens_lr", "recall", "prototypes", "sharpen", "pull"  # its switches

type Grid = list[tuple[str, dict[str, Any]]]


def rows(*methods: str) -> Grid:
    return [(method, {}) for method in methods]


def vary(method: str, key: str, values: list, **fixed: Any) -> Grid:
    return [(method, fixed | {key: value}) for value in values]


def without(method: str, *keys: str) -> Grid:
    return [(method, {}), *((method, {key: False}) for key in keys)]


GRIDS: dict[str, Grid] = {
    # MoASE++ Tables VI to IX and Fig. 8
    "experts": vary("moase", "experts", [2, 4, 8, 16]),
    "balance": [
        *vary("moase", "top_experts", [4, 3, 2, 1, 0]),
        *vary("moasepp", "top_experts", [4, 3, 2, 1, 0]),
    ],
    "modules": [
        ("cotta", {}),
        *vary("moase", "sdd", ["off", "token"], dar=False, asg=False),
        ("moase", {"asg": False}),
        ("moase", {}),
        ("moasepp", {}),
    ],
    "opd": [
        *vary("moasepp", "ema", [0.997, 0.998, 0.999]),
        *vary("moasepp", "views", [1, 2, 3], temperature=2.0, opd_weight=0.3),
        *vary("moasepp", "temperature", [2.0, 3.0]),
        *vary("moasepp", "opd_weight", [0.5], temperature=2.0),
    ],
    "sdd": vary("moase", "sdd", ["token", "channel"]),
    "rank": vary("moase", "rank", [24, 48, 96, 192]),
    # D-Align Table 6
    "dalign": without("dalign", "align_prompt", "image_prompt", "fr", "cora"),
    # The stable recipes, less one part at a time
    "moasepp-stable": [
        *without("moasepp", "opd", *STABILISER),
        ("moasepp", {"lr": 1e-12}),  # the lens alone learns
        ("moasepp", {"dar": True}),
        ("moasepp", {"policy": True}),
        ("moasepp", {"sdd": "off"}),
        ("correction", {}),
    ],
    "dalign-stable": [
        *without("dalign", *STABILISER),
        ("dalign", {"norm_lr": 1e-12}),  # the lens alone learns
        ("dalign", {"cora": True}),
        ("dalign", {"masks": (0.0,)}),
        ("correction", {}),
    ],
}
