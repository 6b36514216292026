"""The errors that carry a message for the user, and so need no traceback."""


class UsageError(ValueError):
    """Bad usage or a bad input file: exit status 2."""


class CaseError(Exception):
    """A case can't be judged as it stands: the job's status is `error`."""


class Skip(Exception):
    """This machine can't run the job: its status is `skip`."""
