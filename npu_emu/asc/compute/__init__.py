"""The instructions of the Cube (the matrix unit) and of the vector unit.

A vector instruction runs in repeats of 256 bytes, or eight blocks. A lane is one element of a
repeat. Throughout, `given` holds a call's arguments by name, and `on` marks the enabled lanes.
"""
