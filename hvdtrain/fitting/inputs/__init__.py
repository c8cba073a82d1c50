"""The kinds of data that `fit` takes, each as passes of global batches."""
