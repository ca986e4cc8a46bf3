"""The emulated core beneath pyasc's API: its memories, pipes, registers and arithmetic.

The memories are the UB (the vector unit's), L1, L0A and L0B (the Cube's operands), L0C (its
accumulator), BT (bias table) and FB (Fixpipe's scales). GM is global memory, which cores share.
"""
