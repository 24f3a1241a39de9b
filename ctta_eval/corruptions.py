"""The 15 common corruptions of Hendrycks and Dietterich (ICLR 2019), batched and seeded.

Images whose shorter side is at most 64 px get CIFAR-10-C's constants, larger ones ImageNet-C's.
The output resembles those benchmarks but is not them: the random draws differ, frost is a
generated texture instead of photographs, and the result is not stored as JPEG.

Each corruption maps (x, generator, *constants) to a tensor like x: float (B, 3, H, W) in [0, 1].
"""

import io
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor
from torchvision.transforms.functional import pil_to_tensor, rgb_to_grayscale, to_pil_image

SMALL_SIDE = 64
CHUNK_PIXELS = 2**17  # work on this many pixels at a time: they stay in the CPU's cache


def uniform(rng: Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=rng)


def mirror(index: Tensor, size: int) -> Tensor:
    """Reflect indices into [0, size), however far outside they lie."""
    period = max(2 * size - 2, 1)
    index = index % period
    return torch.minimum(index, period - index)


def smooth(x: Tensor, sigma: float, radius: int | None = None) -> Tensor:
    """Gaussian filter with mirrored edges; as two matrix products, so any sigma costs the same."""
    radius = round(3 * sigma) if radius is None else radius
    if radius == 0:
        return x
    taps = torch.arange(-radius, radius + 1)
    weights = (-0.5 * (taps / sigma) ** 2).softmax(0)

    def matrix(size: int) -> Tensor:
        sources = mirror(torch.arange(size)[:, None] + taps, size)
        return torch.zeros(size, size).scatter_add_(1, sources, weights.expand(size, -1))

    return matrix(x.shape[-2]) @ x @ matrix(x.shape[-1]).T


def streak(x: Tensor, degrees: Tensor, radius: int, sigma: float) -> Tensor:
    """ImageMagick's motion blur: a one-sided Gaussian along each image's own angle."""
    batch, _, height, width = x.shape
    reach = min(2 * radius, math.ceil(4 * sigma))
    weights = (-0.5 * (torch.arange(reach + 1) / sigma) ** 2).softmax(0)
    shifted = F.pad(x, [reach] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    image, angle, out = torch.arange(batch), degrees.deg2rad(), torch.zeros_like(x)
    for step, weight in enumerate(weights.tolist()):
        dy, dx = (step * angle.sin()).round().long(), (step * angle.cos()).round().long()
        out.add_(shifted[image, :, reach + dy, reach + dx], alpha=weight)
    return out


def zoom(x: Tensor, factor: float) -> Tensor:
    """Enlarge about the centre, keeping the size."""

    def centre(x: Tensor, height: int, width: int) -> Tensor:
        top, left = (x.shape[-2] - height) // 2, (x.shape[-1] - width) // 2
        return x[..., top : top + height, left : left + width]

    height, width = x.shape[-2:]
    crop = centre(x, math.ceil(height / factor), math.ceil(width / factor))
    size = [round(side * factor) for side in crop.shape[-2:]]
    return centre(F.interpolate(crop, size, mode="bilinear", align_corners=True), height, width)


def plasma(x: Tensor, rng: Generator, decay: float) -> Tensor:
    """A diamond-square fractal in [0, 1] for each image: (B, 1, H, W)."""
    batch, _, height, width = x.shape
    grid, roughness = torch.zeros(batch, 1, 1), 1.0

    def jitter(total: Tensor) -> Tensor:
        return total / 4 + uniform(rng, -roughness, roughness, *total.shape)

    while grid.shape[-1] < max(height, width, 2):  # each pass doubles a grid that wraps around
        across, down = grid + grid.roll(-1, 2), grid + grid.roll(-1, 1)
        centres = jitter(across + across.roll(-1, 1))
        tops = jitter(across + centres + centres.roll(1, 1))
        lefts = jitter(down + centres + centres.roll(1, 2))
        grid = F.pixel_shuffle(torch.stack([grid, tops, lefts, centres], 1), 2)[:, 0]
        roughness /= decay**2
    grid = grid - grid.amin((1, 2), keepdim=True)
    return (grid / grid.amax((1, 2), keepdim=True))[:, None, :height, :width]


def with_pillow(x: Tensor, edit: Callable[[Image.Image], Image.Image]) -> Tensor:
    pixels = (x * 255).round().byte()
    return torch.stack([pil_to_tensor(edit(to_pil_image(image))) for image in pixels]) / 255


def gaussian_noise(x: Tensor, rng: Generator, std: float) -> Tensor:
    return x + std * torch.randn(x.shape, generator=rng)


def shot_noise(x: Tensor, rng: Generator, photons: float) -> Tensor:
    return torch.poisson(x * photons, rng) / photons


def impulse_noise(x: Tensor, rng: Generator, fraction: float) -> Tensor:
    draw = torch.rand(x.shape, generator=rng)
    return torch.where(draw < fraction, (draw < fraction / 2).float(), x)


def defocus_blur(x: Tensor, rng: Generator, radius: float, sigma: float) -> Tensor:
    reach = int(radius) + 2
    taps = torch.arange(-reach, reach + 1)
    disk = smooth((taps[:, None] ** 2 + taps**2 <= radius**2).float(), sigma, radius=1)
    rows, columns = (mirror(torch.arange(-reach, side + reach), side) for side in x.shape[-2:])
    padded = x[:, :, rows][:, :, :, columns]
    return F.conv2d(padded, (disk / disk.sum()).expand(3, 1, -1, -1), groups=3)


def glass_blur(x: Tensor, rng: Generator, sigma: float, shift: int, passes: int) -> Tensor:
    """From the last pixel to the first, each takes the current value of a random neighbour."""
    batch, _, height, width = x.shape
    own = torch.arange(height * width)
    row, column = own // width, own % width
    inside = (row > shift) & (row <= height - shift) & (column > shift) & (column <= width - shift)
    pixels = smooth(x, sigma).flatten(2)
    for _ in range(passes):
        dy, dx = torch.randint(-shift, shift, (2, batch, len(own)), generator=rng)
        source = own + inside * (dy * width + dx)
        # A later neighbour has already been overwritten: follow such chains to their ends.
        end = torch.maximum(source, own)
        while not torch.equal(further := end.gather(1, end), end):
            end = further
        pixels = pixels.gather(2, source.gather(1, end)[:, None].expand_as(pixels))
    return smooth(pixels.view_as(x), sigma)


def motion_blur(x: Tensor, rng: Generator, radius: int, sigma: float) -> Tensor:
    return streak(x, uniform(rng, -45, 45, len(x)), radius, sigma)


def zoom_blur(x: Tensor, rng: Generator, count: int, step: float) -> Tensor:
    return sum((zoom(x, 1 + i * step) for i in range(count)), x) / (count + 1)


def snow(
    x: Tensor,
    rng: Generator,
    mean: float,
    std: float,
    size: float,
    threshold: float,
    radius: int,
    sigma: float,
    keep: float,
) -> Tensor:
    flakes = zoom(mean + std * torch.randn(x[:, :1].shape, generator=rng), size)
    flakes = (flakes * (flakes >= threshold)).clamp(0, 1)
    flakes = streak(flakes, uniform(rng, -135, -45, len(x)), radius, sigma)
    whitened = torch.maximum(x, 1.5 * rgb_to_grayscale(x) + 0.5)
    return keep * x + (1 - keep) * whitened + flakes + flakes.flip(2, 3)


def frost(x: Tensor, rng: Generator, keep: float, weight: float) -> Tensor:
    """A bluish, cloudy pane with needles of ice in three directions."""
    pane = uniform(rng, 0.32, 0.62, len(x), 1, 1, 1) + 0.25 * plasma(x, rng, 1.4)
    length = 2 if min(x.shape[-2:]) <= SMALL_SIDE else 6
    for _ in range(3):
        seeds = (torch.rand(pane.shape, generator=rng) < 0.04 / length).float()
        pane += 0.7 * length**0.5 * streak(seeds, uniform(rng, 0, 360, len(x)), length, length)
    tint = torch.tensor([0.9, 1.0, 1.07]).view(3, 1, 1)
    return keep * x + weight * (pane * tint).clamp(0, 1)


def fog(x: Tensor, rng: Generator, strength: float, decay: float) -> Tensor:
    peak = x.amax((1, 2, 3), keepdim=True)
    return (x + strength * plasma(x, rng, decay)) * peak / (peak + strength)


def brightness(x: Tensor, rng: Generator, gain: float) -> Tensor:
    value = x.amax(1, keepdim=True)  # raising HSV's value scales all three channels alike
    return torch.where(value > 0, x / value, 1.0) * (value + gain).clamp(max=1)


def contrast(x: Tensor, rng: Generator, factor: float) -> Tensor:
    return torch.lerp(x.mean((2, 3), keepdim=True), x, factor)


def elastic_transform(
    x: Tensor, rng: Generator, amplitude: float, sigma: float, jitter: float
) -> Tensor:
    """A random affine map, then smooth random shifts. Constants are shares of the shorter side."""
    batch, _, height, width = x.shape
    side = min(height, width)
    unit = side if side <= SMALL_SIDE else side * 244 / 224  # ImageNet-C's generator says 244
    half = (torch.tensor([width, height]) - 1).clamp(min=1) / 2
    pixels = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    points = pixels.permute(1, 2, 0) - half  # (H, W, 2): x and y, from the centre

    def sample(x: Tensor, at: Tensor) -> Tensor:
        return F.grid_sample(x, at / half, padding_mode="reflection", align_corners=True)

    corners = side / 3 * torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]])
    moved = corners + unit * uniform(rng, -jitter, jitter, batch, 3, 2)
    back = torch.linalg.solve(F.pad(moved, (0, 1), value=1), corners.expand_as(moved))
    x = sample(x, F.pad(points, (0, 1), value=1) @ back[:, None])
    shifts = smooth(uniform(rng, -1, 1, batch, 2, height, width), unit * sigma)
    return sample(x, points + unit * amplitude * shifts.permute(0, 2, 3, 1))


def pixelate(x: Tensor, rng: Generator, scale: float) -> Tensor:
    height, width = x.shape[-2:]
    small, box = (max(int(width * scale), 1), max(int(height * scale), 1)), Image.Resampling.BOX
    return with_pillow(x, lambda image: image.resize(small, box).resize(image.size, box))


def jpeg_compression(x: Tensor, rng: Generator, quality: int) -> Tensor:
    def compress(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file)

    return with_pillow(x, compress)


# Severities 1 to 5: first CIFAR-10-C's constants, then ImageNet-C's.
# fmt: off
CONSTANTS: dict[Callable[..., Tensor], tuple[list, list]] = {
    gaussian_noise: ([.04, .06, .08, .09, .10], [.08, .12, .18, .26, .38]),
    shot_noise: ([500, 250, 100, 75, 50], [60, 25, 12, 5, 3]),
    impulse_noise: ([.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27]),
    defocus_blur: ([(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
                   [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)]),
    glass_blur: ([(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
                 [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)]),
    motion_blur: ([(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
                  [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)]),
    zoom_blur: ([(7, .01), (12, .01), (16, .01), (21, .01), (26, .01)],
                [(12, .01), (16, .01), (11, .02), (13, .02), (11, .03)]),
    snow: ([(.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9), (.15, .3, 1.75, .55, 10, 4, .9),
            (.25, .3, 2.25, .6, 12, 6, .85), (.3, .3, 1.25, .65, 14, 12, .8)],
           [(.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7), (.55, .3, 4, .9, 12, 8, .7),
            (.55, .3, 4.5, .85, 12, 8, .65), (.55, .3, 2.5, .85, 12, 12, .55)]),
    frost: ([(1, .2), (1, .3), (.9, .4), (.85, .4), (.75, .45)],
            [(1, .4), (.8, .6), (.7, .7), (.65, .7), (.6, .75)]),
    fog: ([(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
          [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)]),
    brightness: ([.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5]),
    contrast: ([.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05]),
    elastic_transform: (
        [(0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)],
        [(2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02)]),
    pixelate: ([.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25]),
    jpeg_compression: ([80, 65, 58, 50, 40], [25, 18, 15, 10, 7]),
}
# fmt: on
BY_NAME = {function.__name__: function for function in CONSTANTS}


def corrupt(images: Tensor, name: str, severity: int, seed: int) -> Tensor:
    """Corrupt uint8 images (B, 3, H, W) on the CPU. The global random state is left alone."""
    if name not in BY_NAME:
        raise ValueError(f"unknown corruption {name!r}; choose from {', '.join(BY_NAME)}")
    if severity not in range(1, 6):
        raise ValueError(f"severity must be 1 to 5, not {severity}")
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"expected uint8 (B, 3, H, W), not {images.dtype} {tuple(images.shape)}")
    function, (height, width) = BY_NAME[name], images.shape[-2:]
    constants = CONSTANTS[function][min(height, width) > SMALL_SIDE][severity - 1]
    constants = constants if isinstance(constants, tuple) else (constants,)
    rng, out = Generator().manual_seed(seed), torch.empty(images.shape, dtype=torch.uint8)
    step = max(CHUNK_PIXELS // (height * width), 1)
    for start in range(0, len(images), step):
        x = function(images[start : start + step].cpu().contiguous() / 255, rng, *constants)
        # Truncate, as the official generators do; the 0.001 keeps rounding error from darkening.
        out[start : start + step] = (x * 255 + 0.001).clamp(0, 255)
    return out
