"""As much of torch as the trial of a route uses, on NumPy, for an av that has no torch beside it."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np


class _Tensor(np.ndarray):
    def clone(self):
        return self.copy()

    def cpu(self):
        return self

    def numpy(self):
        return np.asarray(self)

    def unbind(self, axis):
        return list(np.moveaxis(self, axis, 0))


def _from_dlpack(capsule):
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)).view(_Tensor)


def install_if_missing():
    if not find_spec("torch"):
        torch = mock.Mock(Tensor=_Tensor, int16=np.int16, from_dlpack=_from_dlpack)
        torch.device = lambda kind, index: SimpleNamespace(index=index)
        sys.modules |= {"torch": torch, "torch.utils": torch.utils, "torch.utils.dlpack": torch}
        sys.modules |= {"torch.nn": torch.nn, "torch.nn.functional": torch.nn.functional}
