"""What we lay over or reach into: Horovod, Keras and TensorFlow. Each private call has a contract test."""
