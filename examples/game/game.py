"""Guess a number from 1 to 9. Each conversation gets an instance of its own."""

import random
import re


class GuessTheNumber:
    def reset(self, seed: int) -> None:
        """Ask for `seed`, `prompt`, `answer` or any column. Return text to replace the row's prompt."""
        self.secret = random.Random(seed).randint(1, 9)
        self.tried: set[int] = set()

    def step(self, reply: str) -> tuple[str, float, bool]:
        """Returns what to answer, a reward, and whether the game is over."""
        digits = re.findall(r"[1-9]", reply)
        if len(digits) != 1:
            return "Reply with just one digit.", 0.0, False
        guess = int(digits[0])
        if guess == self.secret:
            return "", 1.0, True
        is_new = guess not in self.tried
        self.tried.add(guess)
        return "Higher." if guess < self.secret else "Lower.", 0.2 * is_new, False
