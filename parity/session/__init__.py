"""From what the user asked for to jobs, and from jobs to results."""
