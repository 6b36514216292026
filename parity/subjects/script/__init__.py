"""A training script that knows nothing of us, judged from recordings of its runs."""
