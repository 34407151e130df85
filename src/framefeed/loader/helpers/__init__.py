"""Helper processes, which run a pass's `BatchReader` outside the trainer's interpreter.

`crew.py` is the trainer's end and `server.py` a helper's. Calls go over `wire.py`, and pictures through
`memory.py`.
"""
