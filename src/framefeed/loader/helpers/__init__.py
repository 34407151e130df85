"""Helper processes, which run a pass's `BatchReader` outside the trainer's interpreter.

`pool.py` and `process.py` are the trainer's end, `server.py` is a helper's, and `transport.py` joins them.
"""
