"""Decides where each weight of a model lives. Nothing here needs a device."""
