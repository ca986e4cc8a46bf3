"""The attention operators, for `training` and for `inference`, and what the two share.

`checks` reports problems, `layouts` moves axes, `lengths` finds the sequences, and `masks` says
what each query sees.
"""
