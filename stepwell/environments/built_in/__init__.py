"""The built-in rewards that need no symbolic maths."""
