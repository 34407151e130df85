"""`Augment` beside torchvision's operations and lerobot's transforms."""

import numpy as np
import pytest
import torch
from lerobot.transforms import ImageTransformConfig, ImageTransforms, ImageTransformsConfig

import framefeed as ff
from framefeed.integrations.lerobot.augment import augment_of
from framefeed.pixels.augment import settings_of
from support.pixels import beside_torchvision, errors_beside_torchvision

TOP, DRAWS = "observation.images.top", 1500


@pytest.mark.parametrize("name", beside_torchvision())
def test_each_operation_is_within_its_tolerance(g1, name):
    assert errors_beside_torchvision(g1, beside_torchvision()[name])[0] < 1.5


def test_lerobots_defaults_are_augment_lerobot():
    assert settings_of(augment_of(ImageTransformsConfig())) == settings_of(ff.Augment.lerobot())


def settings(most=3, random_order=False, **transforms):
    tfs = {name: ImageTransformConfig(*values) for name, values in transforms.items()}
    return ImageTransformsConfig(True, max_num_transforms=most, random_order=random_order, tfs=tfs)


def traits(pictures):
    """What each operation moves: channel means, spread, edges, and the blackness of each side and corner."""
    values = torch.stack(pictures).float()
    black = (values.amax(1) < 3).float()
    parts = black[:, 0], black[:, :, 0], black[:, 0, :20], black[:, 0, -20:]
    edges = values.diff(dim=3).abs().mean((1, 2, 3))
    return torch.stack([*values.mean((2, 3)).T, values.std((1, 2, 3)), edges, *(p.mean(1) for p in parts)])


@pytest.mark.parametrize(
    "config",
    [
        ImageTransformsConfig(enable=True),
        settings(
            2,
            True,
            dim=(3, "ColorJitter", {"brightness": (0.3, 0.9)}),
            flat=(1, "ColorJitter", {"contrast": 0.7}),
            none=(2, "Identity"),
            off=(0, "MotionBlur"),
            turn=(1, "RandomAffine", {"degrees": (5, 15), "translate": (0.2, 0.02)}),
        ),
        settings(turn=(1, "RandomRotation", {"degrees": (5, 15)})),
    ],
)
def test_settings_become_the_same_distribution(cameras, config):
    def dataset(**options):
        return ff.LeRobotDataset(cameras, cameras=[TOP], return_uint8=True, cache="8MiB", **options)

    torch.manual_seed(0)
    picture, transforms = dataset()[3][TOP], ImageTransforms(config)
    theirs = traits([transforms(picture) for _ in range(DRAWS)])
    (batch,) = dataset(augment=augment_of(config)).to_dataloader(DRAWS, sampler=[3] * DRAWS)
    ours = traits(list(batch[TOP]))
    # Four standard errors, and what rounding to levels leaves.
    slack = 4 * theirs.std(1) * (2 / DRAWS) ** 0.5 + torch.tensor([0.5] * 5 + [0.005] * 4)
    assert ((ours.mean(1) - theirs.mean(1)).abs() < slack).all()
    assert np.allclose(ours.std(1), theirs.std(1), rtol=0.12, atol=0.01)


@pytest.mark.parametrize(
    "kind, arguments",
    [
        ("ColorJitter", {"brightness": 0.2, "hue": 0.1}),
        ("RandomAffine", {"degrees": 5, "scale": (0.9, 1.1)}),
        ("RandomAffine", {"degrees": 5, "interpolation": "bilinear"}),
        ("RandomRotation", {"degrees": 5, "fill": 128}),
        ("GaussianNoise", {}),
    ],
)
def test_another_distribution_is_refused(kind, arguments):
    with pytest.raises(ff.FramefeedError, match=r"tfs\.odd"):
        augment_of(settings(odd=(1, kind, arguments)))
