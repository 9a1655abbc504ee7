"""--check-numerics: what a rank finds out for itself. The coordinator compares the ranks' readings."""
