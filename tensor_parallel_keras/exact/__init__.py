"""Running an exact plan: the forward pass gives the bits that one device gives."""
