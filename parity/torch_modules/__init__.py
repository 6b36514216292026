"""Runs a `TorchModule`: the module in this process, against its sharded form on real ranks."""
