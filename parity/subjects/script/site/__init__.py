"""The folder that goes on `PYTHONPATH`. Any other module here would hide one of the user's."""
