"""This package makes Horovod 0.28.1 work on Keras 3, and fills some of its gaps on Keras 2.

`hvdtrain install-horovod` copies this package into Horovod, as `horovod._hvdtrain`. So its imports are
relative, and it uses nothing else of hvdtrain. Start reading at `wiring`.
"""
