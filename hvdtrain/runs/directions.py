"""Whether a lower or a higher score is better."""

import re

_WORDS = {
    "min": {
        *("loss", "error", "err", "mse", "rmse", "mae", "mape", "smape", "msle", "rmsle", "nrmse", "rmspe"),
        *("l1", "l2", "crossentropy", "nll", "perplexity", "ppl", "divergence", "kl", "kld", "distance"),
        *("residual", "hinge", "huber", "logcosh", "wer", "cer", "fid", "crps", "brier", "hausdorff"),
    },
    "max": {
        *("accuracy", "acc", "auc", "auroc", "auprc", "precision", "recall", "sensitivity", "specificity"),
        *("f1", "fbeta", "iou", "miou", "jaccard", "dice", "psnr", "snr", "ssim", "r2"),
        *("correlation", "corr", "pearson", "spearman", "similarity", "kappa", "mcc"),
        *("bleu", "rouge", "ndcg"),
    },
}
SIGNS = {"min": 1, "max": -1}  # A score times its sign is better when it is lower.


def direction_by_name(name: str) -> str | None:
    """Returns "min" or "max" from the whole words of a metric's name, or None if they do not tell.

    `dice_loss` is a loss, but `dice_error` says two things.
    """
    split = re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", name)
    words = re.split(r"[^a-z0-9]+", split.lower())
    if words[-1] == "loss":
        return "min"
    known = {*words, *re.split(r"[^a-z0-9]+", name.lower())}
    directions = [direction for direction, theirs in _WORDS.items() if known & theirs]
    is_turned = bool(known & {"neg", "negative", "minus", "inverse"})
    return directions[0] if len(directions) == 1 and not is_turned else None
