"""What torch_npu's attention operators make of their arguments, before and after the kernel.

`checks` reports problems, `layouts` moves axes, `lengths` finds the sequences, and `masks` says
what each query sees. `training` puts those together with `biases` and `dropout`, and `inference`
with `caches`.
"""
