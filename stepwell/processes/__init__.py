"""Child processes that end with their owner, and the addresses that they listen on."""
