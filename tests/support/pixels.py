"""The kernel's operations by their definitions, in float64. Pictures are (3, H, W), from 0 to 255."""

import colorsys

import numpy as np

import framefeed as ff
from framefeed.pixels.augment import Augment, Op
from framefeed.pixels.draws import PROGRAM


def program(whole, size=None, box=None, steps=(), degrees=0, shift=(0, 0)):
    """`box` is the crop's top, left, height and width, and `steps` has pairs of an op and an amount."""
    programs, box = np.zeros(1, PROGRAM), box or (0, 0, *whole)
    programs["begin"], programs["length"] = box[:2], box[2:]
    programs["reach"] = np.maximum(np.divide(box[2:], size or whole), 1)
    programs["cosine"], programs["sine"] = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    programs["shift"] = shift
    for place, (op, amount) in enumerate(steps):
        programs["kinds"][0, place], programs["amounts"][0, place] = op, amount
    return programs


def _tents(old, new):
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = (max(1, old / new) - abs(np.arange(old) - centres[:, None])).clip(0)
    return weights / weights.sum(1, keepdims=True)


def resized(picture, size):
    return _tents(picture.shape[1], size[0]) @ picture @ _tents(picture.shape[2], size[1]).T


def grey(picture):
    return np.tensordot([0.299, 0.587, 0.114], picture, 1)


def _blurred(picture):
    blurred, (height, width) = picture.copy(), picture.shape[1:]
    if min(height, width) > 2:
        nine = sum(picture[:, y : height - 2 + y, x : width - 2 + x] for y in range(3) for x in range(3))
        blurred[:, 1:-1, 1:-1] = (nine + 4 * picture[:, 1:-1, 1:-1]) / 13
    return blurred.round()


def _turned_hue(picture, amount):
    hue, saturation, value = np.vectorize(colorsys.rgb_to_hsv, otypes="ddd")(*picture)
    return np.array(np.vectorize(colorsys.hsv_to_rgb, otypes="ddd")((hue + amount) % 1, saturation, value))


def coloured(picture, op, amount):
    picture = picture.astype(float)
    if op == Op.HUE:
        return _turned_hue(picture, amount)
    base = {
        Op.BRIGHTNESS: lambda: 0,
        Op.CONTRAST: lambda: grey(picture).mean(),
        Op.SATURATION: lambda: grey(picture),
        Op.SHARPNESS: lambda: _blurred(picture),
    }[op]()
    return (base + (picture - base) * amount).clip(0, 255)


def warped(picture, cosine, sine, shift):
    """The picture, and which of its pixels lie clear of a boundary between two samples."""
    height, width = picture.shape[1:]
    y, x = np.mgrid[:height, :width] + np.reshape(0.5 - np.array([height, width]) / 2 - shift, (2, 1, 1))
    places = np.array([height / 2 + x * sine + y * cosine, width / 2 + x * cosine - y * sine])
    rows, columns = np.floor(places).astype(int)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    is_clear = (abs(places - places.round()) > 1e-3).all(0)
    return picture[:, rows % height, columns % width] * is_inside, is_clear


def rendered(picture, drawn, size):
    """What one program makes of a picture, rounded between its steps."""
    (top, left), (height, width) = drawn["begin"].round().astype(int), drawn["length"].round().astype(int)
    picture = resized(picture[:, top : top + height, left : left + width].astype(float), size).round()
    for op, amount in zip(drawn["kinds"], drawn["amounts"]):
        if op == Op.WARP:
            picture = warped(picture, drawn["cosine"], drawn["sine"], drawn["shift"])[0]
        elif op:
            picture = coloured(picture, op, amount).round()
    return picture


def beside_torchvision():
    """For each operation: a dataset's arguments, and the same by torchvision, for 640×480 pictures."""
    from torchvision.transforms.v2 import functional

    def cropped(scale, size):
        sides = [round(side * scale**0.5) for side in (480, 640)]
        options = {"augment": Augment(scale).for_evaluation(), "image_size": size}
        return options, lambda x: functional.resize(functional.center_crop(x, sides), size, antialias=True)

    def fixed(name, amount, function):
        return {"augment": Augment(**{name: (amount, amount)})}, lambda x: function(x, amount)

    amounts = {"brightness": (0.7, 1.3), "contrast": (0.6, 1.4), "saturation": (0.5, 1.5)}
    amounts |= {"hue": (-0.08, 0.3), "sharpness": (0.5, 2)}
    return {
        "Crop of 90%, back to full size": [cropped(0.9, (480, 640))],
        "Crop of 90% or 50%, to 224×224": [cropped(scale, (224, 224)) for scale in (0.9, 0.5)],
        "Rotation, 5° and -40°": [fixed("rotate_degrees", angle, functional.rotate) for angle in (5, -40)],
        "Translation, 5%": [fixed("translate", 0.05, lambda x, _: functional.affine(x, 0, [32, 24], 1, 0))],
        **{
            f"{name.title()}, {low:g} and {high:g}": [
                fixed(name, amount, getattr(functional, f"adjust_{name}")) for amount in (low, high)
            ]
            for name, (low, high) in amounts.items()
        },
    }


def errors_beside_torchvision(root, cases):
    """The mean and the greatest difference in levels, over frames spread through a dataset."""

    def frames(**options):
        dataset = ff.LeRobotDataset(root, return_uint8=True, **options)
        return [
            dataset[row][dataset.meta.camera_keys[0]] for row in range(0, len(dataset), len(dataset) // 12)
        ]

    plain = frames()
    errors = [
        [(ours.int() - same(picture).int()).abs().numpy() for ours, picture in zip(frames(**options), plain)]
        for options, same in cases
    ]
    return max(np.mean(each) for each in errors), max(np.max(each) for each in errors)
