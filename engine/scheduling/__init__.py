"""Decides what runs in each step, and runs it."""
