"""Compares servers from a client's side, and keeps everything needed to check the result."""
