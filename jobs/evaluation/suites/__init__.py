"""Suites: their TOML file, scorers and data sets, and the plan of requests that follows."""
