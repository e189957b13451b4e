"""The Mooncake store. Its library is imported only when it is chosen."""
