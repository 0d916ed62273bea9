"""PyTorch programs, as `torch.export` captures them."""
