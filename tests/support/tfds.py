"""TensorFlow Datasets as a writer and a reader of RLDS. It needs the environment of `make test-tensorflow`.

Import both libraries from here, so that neither looks for a cloud's metadata server or for its own bucket.
"""

import os

os.environ |= {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}

import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True

__all__ = ["flattened", "tf", "tfds", "write_with_tfds"]


def write_with_tfds(folder, features, splits, episodes_a_shard):
    """`splits` has each split's episodes. The dataset's name is "written"."""
    folder.mkdir(parents=True, exist_ok=True)
    identity = tfds.core.DatasetIdentity("written", tfds.core.Version("1.0.0"), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, episodes_a_shard)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()
    return folder


def flattened(tree):
    """The leaves of nested dicts, by path."""
    leaves = {}
    for name, each in tree.items():
        inner = flattened(each) if isinstance(each, dict) else {"": each}
        leaves |= {f"{name}/{path}".rstrip("/"): leaf for path, leaf in inner.items()}
    return leaves
