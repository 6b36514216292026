"""The case file: what a worker calls to build one job's subject."""


def generate(model, **arguments):
    if model:
        from models import Model

        return Model(**arguments)
    from programs import Program

    return Program(**arguments)


def subject(**arguments):
    return generate(**arguments).subject()
