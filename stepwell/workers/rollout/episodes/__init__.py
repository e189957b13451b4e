"""The engine of episodes: coroutines that ask generators for tokens, and call the user's code in other processes."""
