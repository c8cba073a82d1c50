"""Users' code and objects as a graph of source text and plain values.

`capture` makes the graph from live objects, `describe` turns it into the lines that a resume compares, and
`rebuild` makes the objects again in another process. `kept` is the file that holds it in a checkpoint.
"""
