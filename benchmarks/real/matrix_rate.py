"""The limit: a model's FLOPs at the rate of a large matrix product, with all ranks at work."""

import hvdtrain
from benchmarks.real.turns import NAME, Turns

_SIDE, _PRODUCTS = 1024, 12


def main() -> None:
    hvdtrain.init("mpi")
    import tensorflow as tf

    from benchmarks.real.keras_models import step_flops

    turns = Turns(scale=step_flops(NAME) / (2 * _SIDE**3 * _PRODUCTS))
    matrix = tf.random.normal([_SIDE, _SIDE])
    while True:
        for _ in range(_PRODUCTS):
            tf.matmul(matrix, matrix)
        if not turns.after_step():
            return


if __name__ == "__main__":
    main()
