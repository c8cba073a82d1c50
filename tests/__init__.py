import hvdtrain  # noqa: F401  (before TensorFlow, so that tests and their jobs switch on oneDNN alike)
