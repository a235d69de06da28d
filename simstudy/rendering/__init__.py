"""Shared presentation code: figure style, colours, rounding and the base HTML template."""
