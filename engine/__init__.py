"""Loads a model and generates text."""
