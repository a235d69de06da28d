"""Benchmark cases, a module for each area. Each has `generate_cases`."""
