"""The workers that Ray hosts. They are thin, and are the only code that reads and writes the data plane."""
