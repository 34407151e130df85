from support.ranks import ranks  # noqa: F401
