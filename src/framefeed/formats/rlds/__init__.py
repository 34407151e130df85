"""RLDS: episodes as `tf.train.Example`s in the TFRecord shards of a TensorFlow Datasets folder."""
