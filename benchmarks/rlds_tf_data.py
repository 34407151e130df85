"""tf.data as dlimp sets it up for Octo and OpenVLA: it flattens episodes, shuffles, and only then decodes."""

from functools import partial

from support.tfds import flattened, tf, tfds
from transforms import DRAW, JITTER

SHUFFLE_BUFFER = 25_000
AUTOTUNE = tf.data.AUTOTUNE


def _augmented(picture, resizing, is_fixed):
    """`vla`'s crop and four changes of colour, in TensorFlow's own operations."""
    window = [round(each * 0.9**0.5) for each in picture.shape[:2]]
    if is_fixed:
        picture, draw = tf.image.resize_with_crop_or_pad(picture, *window), DRAW
    else:
        picture = tf.image.random_crop(picture, [*window, 3])
        draw = {name: (name != "hue") + tf.random.uniform((), -each, each) for name, each in JITTER.items()}
    picture = tf.image.resize(picture, **resizing) * (draw["brightness"] / 255)
    picture = tf.clip_by_value(tf.image.adjust_contrast(picture, draw["contrast"]), 0, 1)
    picture = tf.image.adjust_hue(tf.image.adjust_saturation(picture, draw["saturation"]), draw["hue"])
    return tf.image.convert_image_dtype(picture, tf.uint8, saturate=True)


def batches(folder, batch_size, shapes, resizing=None, is_fixed=False):
    """Endless batches. `shapes` has each camera's, and `resizing` says how augmented pictures are resized.

    With `is_fixed`, the steps come in order, and have one draw and the accurate decode.
    """
    decode = partial(tf.io.decode_jpeg, channels=3, dct_method="INTEGER_ACCURATE" if is_fixed else "")

    def decoded(step):
        pictures = {path: tf.ensure_shape(decode(step[path]), shape) for path, shape in shapes.items()}
        return step | {
            path: _augmented(each, resizing, is_fixed) if resizing else each
            for path, each in pictures.items()
        }

    # The benchmark's files lie in the page cache, so more readers would only hold more episodes in memory.
    reading = tfds.ReadConfig(skip_prefetch=True, interleave_cycle_length=1 if is_fixed else 2)
    episodes = tfds.builder_from_directory(folder).as_dataset(
        "train",
        shuffle_files=not is_fixed,
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=reading,
    )
    steps = episodes.repeat().flat_map(
        lambda each: tf.data.Dataset.from_tensor_slices(flattened(each["steps"]))
    )
    steps = steps if is_fixed else steps.shuffle(SHUFFLE_BUFFER)
    options = tf.data.Options()
    options.deterministic = is_fixed
    options.experimental_optimization.map_fusion = True
    options.experimental_optimization.inject_prefetch = False
    return (
        steps.map(decoded, AUTOTUNE).batch(batch_size).prefetch(2).with_options(options).as_numpy_iterator()
    )
