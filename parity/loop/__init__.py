"""One job, step by step, for every kind of subject."""
