"""An OpenEnv environment: guess a digit. It needs the `openenv` package, and not stepwell.

uv run --no-project --with 'openenv>=0.10,<0.11' python examples/openenv/server.py [PORT]
"""

import os
import random
import re
import sys

os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1", FASTMCP_CHECK_FOR_UPDATES="off")

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class GuessTheDigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True  # each session has an instance of its own

    def reset(self, seed: int | None = None, episode_id: str | None = None) -> Hint:
        self._secret, self._tried = random.Random(seed).randint(1, 9), set()
        self._state = State(episode_id=episode_id)
        return Hint(text="I am thinking of a digit from 1 to 9. Guess it.")

    def step(self, action: Guess) -> Hint:
        self._state.step_count += 1
        digits = re.findall(r"[1-9]", action.message)
        if len(digits) != 1:
            return Hint(text="Reply with just one digit.", reward=0.0)
        guess = int(digits[0])
        if guess == self._secret:
            return Hint(text="Correct.", reward=1.0, done=True)
        is_new = guess not in self._tried
        self._tried.add(guess)
        return Hint(text="Higher." if guess < self._secret else "Lower.", reward=0.2 * is_new)

    @property
    def state(self) -> State:
        return self._state


app = create_fastapi_app(GuessTheDigit, Guess, Hint, max_concurrent_envs=256)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8765, log_level="warning")
