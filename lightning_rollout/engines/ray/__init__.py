"""Engines and frozen models on Ray."""
