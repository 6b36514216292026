"""Fails as Triton does where there is no GPU: at a launch, and not before."""


class jit:
    def __init__(self, function):
        pass

    def __getitem__(self, grid):
        return self.run

    def run(self, *args):
        raise RuntimeError("0 active drivers ([]). There should only be one.")
