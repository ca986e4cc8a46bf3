"""A kernel's view of memory: tensors, buffers, queues and the paths between them."""
