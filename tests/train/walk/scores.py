"""Every loss, metric and optimizer of Keras's, with arguments other than its defaults."""

import keras
import numpy as np

from tests.helpers.keras_features import installed_part

SAMPLES = 18


def problem(kind):
    """x, y, and the last layer's units and activation."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SAMPLES, 5), np.float32)
    labels = np.arange(SAMPLES) * 7 % 4
    bits = (rng.random((SAMPLES, 4)) < 0.5).astype(np.float32)
    y, activation = {
        "real": (rng.standard_normal((SAMPLES, 4), np.float32), None),
        "positive": (rng.random((SAMPLES, 4), np.float32) + 0.5, "softplus"),
        "binary": (bits, "sigmoid"),
        "binary logits": (bits, None),
        "one hot": (np.eye(4, dtype=np.float32)[labels], "softmax"),
        "one hot logits": (np.eye(4, dtype=np.float32)[labels], None),
        "labels": (labels, "softmax"),
        "labels logits": (labels, None),
        "sequences": (rng.integers(1, 4, (SAMPLES, 2)), None),
    }[kind]

    def build():
        steps = [keras.layers.Dense(25), keras.layers.Reshape((5, 5))] if kind == "sequences" else []
        hidden = [keras.layers.Dense(6, "tanh"), *steps]
        return keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(4, activation)])

    return x, y, build


# Name -> the problem, and the arguments.
LOSSES = {
    "BinaryCrossentropy": ("binary logits", {"from_logits": True, "label_smoothing": 0.1}),
    "BinaryFocalCrossentropy": ("binary", {"apply_class_balancing": True, "alpha": 0.4, "gamma": 1.0}),
    "CTC": ("sequences", {"reduction": "sum"}),
    "CategoricalCrossentropy": ("one hot", {"label_smoothing": 0.2, "reduction": "sum"}),
    "CategoricalFocalCrossentropy": ("one hot logits", {"from_logits": True, "alpha": [0.1, 0.2, 0.3, 0.4]}),
    "CategoricalGeneralizedCrossEntropy": ("labels", {"q": 0.3}),
    "CategoricalHinge": ("one hot logits", {"reduction": "mean"}),
    "CosineSimilarity": ("real", {"axis": 1, "reduction": "mean_with_sample_weight"}),
    "Dice": ("binary", {"axis": 1}),
    "Hinge": ("binary logits", {"reduction": "sum"}),
    "Huber": ("real", {"delta": 0.3}),
    "KLDivergence": ("one hot", {"reduction": "sum"}),
    "LogCosh": ("real", {"reduction": "mean"}),
    "MeanAbsoluteError": ("real", {"reduction": "sum"}),
    "MeanAbsolutePercentageError": ("positive", {"reduction": "mean"}),
    "MeanSquaredError": ("real", {"reduction": "sum", "dtype": "float32"}),
    "MeanSquaredLogarithmicError": ("positive", {"reduction": "sum"}),
    "Poisson": ("positive", {"reduction": "mean"}),
    "SparseCategoricalCrossentropy": ("labels logits", {"from_logits": True, "ignore_class": 2}),
    "SparseCategoricalFocalCrossentropy": ("labels", {"gamma": 1.0}),
    "SquaredHinge": ("binary logits", {"reduction": "mean"}),
    "Tversky": ("binary", {"alpha": 0.3, "beta": 0.7, "axis": 1}),
}
# These compare samples with each other.
ACROSS_SAMPLES = {
    "Circle": ("labels logits", {"gamma": 2.0, "margin": 0.2}),
    "Dice": ("binary", {}),
    "Tversky": ("binary", {"alpha": 0.3, "beta": 0.7}),
}
LOSSES_LEFT_OUT = {"Loss": "a base class"}

_COUNTS = {
    name: {"thresholds": [0.4, 0.6]}
    for name in ("FalseNegatives", "FalsePositives", "TrueNegatives", "TruePositives")
}
# The problem -> name -> arguments.
METRICS = {
    "real": {
        "ConcordanceCorrelation": {"axis": 1},
        "CosineSimilarity": {"axis": 1},
        "LogCoshError": {},
        "MeanAbsoluteError": {},
        "MeanMetricWrapper": {"fn": keras.losses.huber, "delta": 0.3},
        "MeanSquaredError": {},
        "PearsonCorrelation": {"axis": 1},
        "R2Score": {"class_aggregation": "variance_weighted_average", "num_regressors": 2},
        "RootMeanSquaredError": {},
    },
    "positive": {"MeanAbsolutePercentageError": {}, "MeanSquaredLogarithmicError": {}, "Poisson": {}},
    "binary": {
        "AUC": {"curve": "PR", "multi_label": True, "num_thresholds": 50},
        "Accuracy": {},
        "BinaryAccuracy": {"threshold": 0.6},
        "BinaryCrossentropy": {"label_smoothing": 0.1},
        "BinaryIoU": {"target_class_ids": [1], "threshold": 0.4},
        "F1Score": {"threshold": 0.5},
        "Hinge": {},
        "Precision": {"top_k": 2},
        "PrecisionAtRecall": {"recall": 0.6},
        "Recall": {"class_id": 1, "thresholds": 0.4},
        "RecallAtPrecision": {"precision": 0.5},
        "SensitivityAtSpecificity": {"specificity": 0.4},
        "SpecificityAtSensitivity": {"sensitivity": 0.4, "class_id": 2},
        "SquaredHinge": {},
        **_COUNTS,
    },
    "one hot": {
        "CategoricalAccuracy": {},
        "CategoricalCrossentropy": {"label_smoothing": 0.1},
        "CategoricalHinge": {},
        "FBetaScore": {"average": "weighted", "beta": 2.0},
        "KLDivergence": {},
        "OneHotIoU": {"num_classes": 4, "target_class_ids": [0, 2]},
        "OneHotMeanIoU": {"num_classes": 4},
        "TopKCategoricalAccuracy": {"k": 2},
    },
    "labels": {
        "IoU": {"num_classes": 4, "target_class_ids": [1, 3], "sparse_y_pred": False},
        "MeanIoU": {"num_classes": 4, "ignore_class": 0, "sparse_y_pred": False},
        "SparseCategoricalAccuracy": {},
        "SparseCategoricalCrossentropy": {},
        "SparseTopKCategoricalAccuracy": {"k": 2},
    },
}
METRICS_LEFT_OUT = {
    "Metric": "a base class",
    **dict.fromkeys(("Mean", "Sum"), "it takes values, not targets and outputs"),
}

OPTIMIZERS = {
    "Adadelta": {"learning_rate": 1.0, "rho": 0.8, "clipnorm": 0.1},
    "Adafactor": {"learning_rate": 0.1, "beta_2_decay": -0.5, "relative_step": False},
    "Adagrad": {"learning_rate": 0.1, "initial_accumulator_value": 0.5, "global_clipnorm": 0.1},
    "Adam": {"learning_rate": 0.05, "beta_1": 0.5, "epsilon": 1e-3, "use_ema": True, "ema_momentum": 0.5},
    "AdamW": {"learning_rate": 0.05, "weight_decay": 0.5, "amsgrad": True, "loss_scale_factor": 128},
    "Adamax": {"learning_rate": 0.05, "beta_2": 0.9, "clipvalue": 0.05},
    "Ftrl": {
        "learning_rate": 0.1,
        "l1_regularization_strength": 0.01,
        "l2_shrinkage_regularization_strength": 0.1,
    },
    "Lamb": {"learning_rate": 0.05, "weight_decay": 0.1},
    "Lion": {"learning_rate": 0.01, "beta_1": 0.8, "weight_decay": 0.5},
    "Muon": {"learning_rate": 0.05, "ns_steps": 3, "exclude_layers": ["nothing"]},
    "Nadam": {"learning_rate": 0.05, "use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    "RMSprop": {"learning_rate": 0.01, "momentum": 0.5, "centered": True},
    "SGD": {
        "learning_rate": 0.1,
        "momentum": 0.9,
        "nesterov": True,
        "loss_scale_factor": 128,
        "clipnorm": 0.5,
    },
    "ScheduleFreeAdamW": {"learning_rate": 0.05, "warmup_steps": 2},
}
OPTIMIZERS_LEFT_OUT = {
    "Optimizer": "a base class",
    "LossScaleOptimizer": "refused, with a pointer to precision: mixed_float16",
    "MultiOptimizer": "it has a test of its own",
}
LOSSES = installed_part(keras.losses, LOSSES)
OPTIMIZERS = installed_part(keras.optimizers, OPTIMIZERS)
OPTIMIZERS_LEFT_OUT = installed_part(keras.optimizers, OPTIMIZERS_LEFT_OUT)
