"""What Horovod 0.28.1 needs to work on today's Keras.

`hvdtrain install-horovod` copies this package into Horovod, as `horovod._hvdtrain`. So its imports are
relative, and it uses nothing else of hvdtrain. Start reading at `wiring`.
"""
