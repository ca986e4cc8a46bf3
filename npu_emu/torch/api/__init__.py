"""torch_npu's own API: `torch.npu`, the fused operators and the loss scaler."""
