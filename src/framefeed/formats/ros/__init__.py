"""Recordings of robots: topics of messages, read as frames or aligned into samples.

From the bottom up: `container` is what any file format gives, and `mcap/`, `ros1/` and `db3/` are those.
`bags` finds a recording's files, and `recording` numbers their messages as one. `messages`, `cameras` and
`features` read a message. `gops` and `stream` make a topic a stream for the engine.
`clocks` and `align` put topics on ticks.
"""
