"""A module for each kind of problem, with one function: ``build(config) -> Problem``."""
