"""How a generator serves episodes: requests as they come, each for its own version of the policy."""
