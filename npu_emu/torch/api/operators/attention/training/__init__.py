"""`npu_fusion_attention` and its gradient, with their batches, biases and dropout."""
