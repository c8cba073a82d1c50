"""Every layer of Keras's, with arguments other than its defaults, or the reason why it is left out."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from tests.helpers.keras_features import installed_part

VECTOR, SEQUENCE, IMAGE, VOLUME = (4,), (6, 4), (8, 8, 3), (4, 4, 4, 2)
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
UNIT_RANGE = {"value_range": (0, 1)}


class Case(NamedTuple):
    shape: tuple[int, ...]
    apply: Callable  # From a tensor to a tensor, through new layers.
    dtype: str = "float32"  # Integers lie between 0 and 5, and floats between 0 and 1.
    trains_inputs: bool = True  # Whether a gradient can pass through it.


def case(shape, name, *arguments, dtype="float32", trains_inputs=True, **options):
    return Case(shape, lambda x: getattr(layers, name)(*arguments, **options)(x), dtype, trains_inputs)


def on_two(shape, name, *arguments, **options):
    return Case(shape, lambda x: getattr(layers, name)(*arguments, **options)([x, keras.ops.cos(x)]))


def adapted(layer, values):
    layer.adapt(values)
    return layer


def masked(x):
    """About a third of the steps."""
    return layers.Masking(0.0)(x * keras.ops.cast(x[..., :1] > keras.ops.mean(x, (1, 2), True), x.dtype))


def with_lora(x):
    layer = layers.Dense(3, "gelu", kernel_regularizer="l1", activity_regularizer="l2", lora_rank=2)
    return layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.3))(layer(x))


def tied(x):
    embedding = layers.ReversibleEmbedding(6, 4, logit_soft_cap=5.0)
    return embedding(keras.ops.tanh(embedding(x)), reverse=True)


RECURRENT = {"return_sequences": True, "go_backwards": True}
REPEATABLE = {
    "Activation": case(VECTOR, "Activation", "mish"),
    "ActivityRegularization": case(VECTOR, "ActivityRegularization", l1=0.1, l2=0.2),
    "AdditiveAttention": on_two(SEQUENCE, "AdditiveAttention", use_scale=True),
    "Attention": on_two(SEQUENCE, "Attention", use_scale=True, score_mode="concat"),
    "AutoContrast": case(IMAGE, "AutoContrast", **UNIT_RANGE, trains_inputs=False),
    "Bidirectional": Case(SEQUENCE, lambda x: layers.Bidirectional(layers.SimpleRNN(2), "mul")(masked(x))),
    "CategoryEncoding": case(VECTOR, "CategoryEncoding", 6, "count", dtype="int32"),
    "CenterCrop": case(IMAGE, "CenterCrop", 4, 6),
    "Concatenate": on_two(SEQUENCE, "Concatenate", axis=1),
    "ContrastLimitedAdaptiveHistogramEqualization": case(
        IMAGE,
        "ContrastLimitedAdaptiveHistogramEqualization",
        **UNIT_RANGE,
        tile_grid_size=(2, 2),
        trains_inputs=False,
    ),
    "Dense": Case(VECTOR, with_lora),
    "Discretization": Case(
        VECTOR,
        lambda x: adapted(layers.Discretization(num_bins=3), np.linspace(0, 0.7, 50))(x),
        trains_inputs=False,
    ),
    "Dot": on_two(SEQUENCE, "Dot", axes=2, normalize=True),
    "ELU": case(VECTOR, "ELU", 0.5),
    "EinsumDense": case(SEQUENCE, "EinsumDense", "abc,cde->abde", (6, 2, 3), bias_axes="de"),
    "Embedding": Case(
        VECTOR,
        lambda x: layers.GlobalAveragePooling1D()(
            layers.Embedding(7, 3, mask_zero=True)(x + keras.ops.eye(1, 4, dtype="int32"))
        ),
        "int32",
    ),
    "Equalization": case(IMAGE, "Equalization", **UNIT_RANGE, bins=16, trains_inputs=False),
    "Flatten": case(IMAGE, "Flatten", "channels_first"),
    "GRU": case(SEQUENCE, "GRU", 3, reset_after=False, **RECURRENT),
    "GRUCell": Case(SEQUENCE, lambda x: layers.RNN(layers.GRUCell(2, use_bias=False))(x)),
    "GroupNormalization": case(SEQUENCE, "GroupNormalization", 2, center=False),
    "GroupQueryAttention": Case(
        SEQUENCE, lambda x: layers.GroupQueryAttention(2, 4, 2)(x, x, use_causal_mask=True)
    ),
    "HashedCrossing": Case((1,), lambda x: layers.HashedCrossing(5, "one_hot")((x, x + 1)), "int64"),
    "Hashing": case(VECTOR, "Hashing", 5, salt=3, output_mode="count", dtype="int64"),
    "Identity": case(VECTOR, "Identity"),
    "IntegerLookup": Case(
        VECTOR,
        lambda x: adapted(layers.IntegerLookup(output_mode="tf_idf"), np.array([[4, 4], [1, 4], [2, 1]]))(x),
        "int64",
    ),
    "LSTM": Case(SEQUENCE, lambda x: layers.LSTM(3, unit_forget_bias=False, go_backwards=True)(masked(x))),
    "LSTMCell": Case(SEQUENCE, lambda x: layers.RNN(layers.LSTMCell(2, "elu"), unroll=True)(x)),
    "Lambda": Case(VECTOR, lambda x: layers.Lambda(keras.activations.softsign)(x)),
    "LayerNormalization": case(SEQUENCE, "LayerNormalization", axis=(1, 2), scale=False),
    "LeakyReLU": case(VECTOR, "LeakyReLU", 0.1),
    "Masking": Case(SEQUENCE, lambda x: layers.GRU(2)(masked(x))),
    "MelSpectrogram": case(
        (64,), "MelSpectrogram", 16, 8, num_mel_bins=3, power_to_db=False, trains_inputs=False
    ),
    "MultiHeadAttention": Case(SEQUENCE, lambda x: layers.MultiHeadAttention(2, 3, 2, output_shape=5)(x, x)),
    "Normalization": Case(
        VECTOR, lambda x: adapted(layers.Normalization(), np.arange(40.0).reshape(10, 4) / 9)(x)
    ),
    "PReLU": case(SEQUENCE, "PReLU", "ones", shared_axes=[1]),
    "Permute": case(IMAGE, "Permute", (3, 1, 2)),
    "Pipeline": Case(IMAGE, lambda x: layers.Pipeline([layers.Rescaling(2.0), layers.CenterCrop(4, 4)])(x)),
    "RMSNormalization": case(SEQUENCE, "RMSNormalization", epsilon=1e-2),
    "RNN": Case(SEQUENCE, lambda x: layers.RNN(layers.SimpleRNNCell(2), return_state=True)(x)[1]),
    "ReLU": case(VECTOR, "ReLU", max_value=0.5, negative_slope=0.1, threshold=0.1),
    "RepeatVector": case(VECTOR, "RepeatVector", 2),
    "Rescaling": case(VECTOR, "Rescaling", 0.5, -1.0),
    "Reshape": case(SEQUENCE, "Reshape", (-1, 3)),
    "Resizing": case(IMAGE, "Resizing", 5, 4, crop_to_aspect_ratio=True),
    "ReversibleEmbedding": Case(VECTOR, tied, "int32"),
    "STFTSpectrogram": case((32, 1), "STFTSpectrogram", "psd", 8, 4, window=None),
    "SimpleRNN": case(SEQUENCE, "SimpleRNN", 3, recurrent_regularizer="l2", **RECURRENT),
    "SimpleRNNCell": Case(SEQUENCE, lambda x: layers.RNN(layers.SimpleRNNCell(2, "relu"))(x)),
    "Softmax": case(SEQUENCE, "Softmax", axis=1),
    "SpectralNormalization": Case(
        VECTOR,
        lambda x: layers.SpectralNormalization(
            layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(stddev=3)), 2
        )(x),
    ),
    "StackedRNNCells": Case(
        SEQUENCE, lambda x: layers.RNN(layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(2)]))(x)
    ),
    "TernaryDense": case(VECTOR, "TernaryDense", 3, use_bias=False),
    "TimeDistributed": Case(SEQUENCE, lambda x: layers.TimeDistributed(layers.Dense(2))(x)),
    "UnitNormalization": case(SEQUENCE, "UnitNormalization", axis=1),
    **{
        name: on_two(VECTOR, name)
        for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
    },
}
for rank, shape in BY_RANK.items():
    for stem, arguments, options in (
        ("AdaptiveAveragePooling{}D", (2,), {}),
        ("AdaptiveMaxPooling{}D", (2,), {}),
        ("AveragePooling{}D", (3, 2, "same"), {}),
        ("Conv{}D", (2, 2), {"dilation_rate": 2, "padding": "same", "bias_regularizer": "l2"}),
        ("Conv{}DTranspose", (2, 2), {"strides": 2}),
        ("Cropping{}D", (1,), {}),
        ("DepthwiseConv{}D", (2,), {"depth_multiplier": 2}),
        ("GlobalAveragePooling{}D", (), {"keepdims": True}),
        ("GlobalMaxPooling{}D", (), {"keepdims": True}),
        ("MaxPooling{}D", (3, 2, "same"), {}),
        ("SeparableConv{}D", (2, 2), {"strides": 2}),
        ("UpSampling{}D", (3,), {}),
        ("ZeroPadding{}D", (2,), {}),
    ):
        if hasattr(layers, name := stem.format(rank)):
            REPEATABLE[name] = case(shape, name, *arguments, **options)
    REPEATABLE[f"ConvLSTM{rank}D"] = case((2, *shape), f"ConvLSTM{rank}D", 2, 2, padding="same")

# With a micro_batch_size these see that many samples, and so differ from Keras.
ON_WHOLE_BATCHES = {
    "BatchNormalization": Case(
        SEQUENCE,
        lambda x: (
            layers.BatchNormalization(1, momentum=0.5, center=False)(x)
            + layers.BatchNormalization(momentum=0.8, epsilon=0.1)(x)
            + layers.BatchNormalization(renorm=True, synchronized=True)(x)
        ),
    ),
}

# In a config these draw other numbers than in Keras. Each is (shape, arguments), and gets a seed.
RANDOM = {
    "AlphaDropout": (VECTOR, {"rate": 0.4}),
    "AugMix": (IMAGE, UNIT_RANGE | {"num_chains": 1, "chain_depth": 1, "all_ops": False}),
    "CutMix": (IMAGE, {"factor": 0.9}),
    "Dropout": (SEQUENCE, {"rate": 0.4, "noise_shape": (None, 1, 4)}),
    "GaussianDropout": (VECTOR, {"rate": 0.4}),
    "GaussianNoise": (VECTOR, {"stddev": 0.4}),
    "MixUp": (IMAGE, {"alpha": 0.9}),
    "Mosaic": (IMAGE, {}),
    "RandAugment": (IMAGE, UNIT_RANGE | {"num_ops": 1}),
    "RandomBrightness": (IMAGE, UNIT_RANGE | {"factor": 0.4}),
    "RandomColorDegeneration": (IMAGE, UNIT_RANGE | {"factor": 0.9}),
    "RandomColorJitter": (IMAGE, UNIT_RANGE | {"brightness_factor": 0.4, "hue_factor": 0.2}),
    "RandomContrast": (IMAGE, UNIT_RANGE | {"factor": 0.4}),
    "RandomCrop": (IMAGE, {"height": 4, "width": 3}),
    "RandomElasticTransform": (IMAGE, UNIT_RANGE | {"scale": 0.5}),
    "RandomErasing": (IMAGE, UNIT_RANGE | {"scale": (0.1, 0.4)}),
    "RandomFlip": (IMAGE, {"mode": "horizontal"}),
    "RandomGaussianBlur": (IMAGE, UNIT_RANGE | {"kernel_size": 5}),
    "RandomGrayscale": (IMAGE, {"factor": 0.6}),
    "RandomHue": (IMAGE, UNIT_RANGE | {"factor": 0.4}),
    "RandomInvert": (IMAGE, UNIT_RANGE | {"factor": 0.9}),
    "RandomPerspective": (IMAGE, {"scale": 0.3}),
    "RandomPosterization": (IMAGE, UNIT_RANGE | {"factor": (1, 6)}),
    "RandomRotation": (IMAGE, {"factor": 0.3, "fill_mode": "wrap"}),
    "RandomSaturation": (IMAGE, UNIT_RANGE | {"factor": 0.4}),
    "RandomSharpness": (IMAGE, UNIT_RANGE | {"factor": 0.9}),
    "RandomShear": (IMAGE, {"x_factor": 0.3}),
    "RandomTranslation": (IMAGE, {"height_factor": 0.3, "width_factor": 0.2}),
    "RandomZoom": (IMAGE, {"height_factor": 0.3}),
    "Solarization": (IMAGE, UNIT_RANGE | {"addition_factor": 0.3, "threshold_factor": (0.2, 0.8)}),
    **{f"SpatialDropout{rank}D": (shape, {"rate": 0.5}) for rank, shape in BY_RANK.items()},
}

LEFT_OUT = {
    **dict.fromkeys(("Layer", "Wrapper", "InputLayer"), "a base class, or part of every case"),
    **dict.fromkeys(("StringLookup", "TextVectorization"), "it takes text, and data of text is refused"),
    **dict.fromkeys(("FlaxLayer", "JaxLayer", "TorchModuleWrapper"), "it needs another framework"),
    "TFSMLayer": "it wraps a SavedModel's own graph",
    "MaxNumBoundingBoxes": "it pads ragged boxes in an input pipeline",
}
REPEATABLE, RANDOM, LEFT_OUT = (installed_part(layers, table) for table in (REPEATABLE, RANDOM, LEFT_OUT))


def random_case(name):
    shape, arguments = RANDOM[name]
    plain = case(shape, name, **arguments, seed=list(RANDOM).index(name) + 1, trains_inputs=False)
    if name == "RandomCrop":  # Keras does not crop at all outside training, so the size changes.
        return plain._replace(apply=lambda x: layers.GlobalMaxPooling2D()(plain.apply(x)))
    return plain


def data_for(cases, samples):
    rng = np.random.default_rng(0)
    x = []
    for shape, _, dtype, _ in cases:
        size = (samples, *shape)
        x.append(
            rng.random(size, np.float32) if dtype == "float32" else rng.integers(6, size=size, dtype=dtype)
        )
    return x, rng.standard_normal((samples, 2), np.float32)


def model_of(cases):
    """The layers side by side, since one run of many is far quicker than many runs."""
    inputs, branches = [], []
    for shape, apply, dtype, trains_inputs in cases:
        inputs.append(x := keras.Input(shape, dtype=dtype))
        if trains_inputs and dtype == "float32":
            x = layers.Dense(shape[-1])(x)
        features = layers.Flatten()(keras.ops.cast(apply(x), "float32"))
        if (width := features.shape[-1]) > 256:
            features *= (64 / width) ** 0.5  # Or training diverges, and rounding decides the small weights.
        branches.append(
            layers.Dense(2, kernel_initializer=keras.initializers.RandomNormal(stddev=0.1))(features)
        )
    return keras.Model(inputs, sum(branches[1:], branches[0]))
