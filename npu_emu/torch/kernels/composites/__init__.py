"""Functions that the chip runs as one operator, but PyTorch would take apart before its dispatcher.

Each `@instead_of` function takes the arguments of the one that it replaces. For a case that it
lacks, it returns `NotImplemented`, and PyTorch takes the original apart after all.
"""
