"""How a kernel holds memory: tensors, the addresses of their elements, and queues of buffers."""
