"""Measures, and functions of them."""
