"""Each augmented workload's changes, as the peers make them in Python and as an `Augment`.

With `fixed`, both make one and the same draw, so that their pictures can be compared.
"""

from dataclasses import replace

JITTER = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5, "hue": 0.08}
DRAW = {"brightness": 1.1, "contrast": 0.8, "saturation": 1.3, "hue": 0.04}


class Vla:
    @staticmethod
    def in_python(fixed=False):
        from torchvision.transforms import v2

        if fixed:
            crop = [v2.CenterCrop((455, 607)), v2.Resize((224, 224), antialias=True)]
            return v2.Compose(crop + [v2.ColorJitter(**{name: (x, x)}) for name, x in DRAW.items()])
        crop = v2.RandomResizedCrop(224, (0.9, 0.9), (4 / 3, 4 / 3), antialias=True)
        return v2.Compose([crop, v2.ColorJitter(**JITTER)])

    @staticmethod
    def augment(fixed=False):
        from framefeed import Augment

        if not fixed:
            return Augment(0.9, **JITTER)
        from framefeed.pixels.augment import following, settings_of

        augment = Augment(0.9, **{name: (x, x) for name, x in DRAW.items()})
        recipe = settings_of(augment)[0]
        return following(augment, recipe._replace(crop=recipe.crop._replace(is_centred=True)), "fixed")


class Lerobot:
    @staticmethod
    def _config(fixed):
        from lerobot.transforms import ImageTransformsConfig

        config = ImageTransformsConfig(enable=True)
        if not fixed:
            return config
        draws = {name: {name: (x, x)} for name, x in (DRAW | {"sharpness": 1.4}).items()}
        draws["affine"] = {"degrees": (3, 3)}
        tfs = {name: replace(each, kwargs=draws[name]) for name, each in config.tfs.items()}
        return replace(config, tfs=tfs, max_num_transforms=len(tfs))

    @classmethod
    def in_python(cls, fixed=False):
        from lerobot.transforms import ImageTransforms

        return ImageTransforms(cls._config(fixed))

    @classmethod
    def augment(cls, fixed=False):
        from framefeed import Augment

        if not fixed:
            return Augment.lerobot()
        from framefeed.integrations.lerobot.augment import augment_of

        return augment_of(cls._config(fixed))


TRANSFORMS = {"vla": Vla, "lerobot": Lerobot}
