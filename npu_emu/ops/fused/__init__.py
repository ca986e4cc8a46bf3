"""torch_npu's fused layers and mixture-of-experts operators. They have no function in `ne`."""
