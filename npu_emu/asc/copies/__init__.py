"""The instructions that copy between memories.

Throughout, `to` lists the destination's elements and `where` the source's, `p` is a checked
parameter record, and `written` marks the values that were initialised (None if all were).
"""
