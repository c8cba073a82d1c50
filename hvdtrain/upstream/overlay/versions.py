"""Tells whether `tf.keras` is Keras 2.

`TF_USE_LEGACY_KERAS=1` makes it Keras 2, while `import keras` stays Keras 3.
"""

import tensorflow as tf

IS_KERAS_2: bool = tf.keras.Model.__module__.startswith("tf_keras.")
