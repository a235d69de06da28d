"""Model formulas: parsing, design matrices and spline bases."""
