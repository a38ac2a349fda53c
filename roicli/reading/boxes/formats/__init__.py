"""One module for each format, with `claims` and `read`. `boxes/files.py` lists them.

Most of them put each shape as an object with a `box`, and leave the rest to `items.shape_rows`.
"""
