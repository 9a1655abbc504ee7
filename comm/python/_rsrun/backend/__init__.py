"""The "rsrun" backend of torch.distributed, for CPU tensors."""
