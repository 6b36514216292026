"""The probe for scripts that train with `torch.optim`."""
