"""A sequence's state as a file: named by users, or saved automatically."""
