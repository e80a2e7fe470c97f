"""Deciding when a conversation begins a reply on a guess, and whether a response may take it."""

from collections.abc import Callable

from duplexfleet.conversation import Setup
from duplexfleet_workers.models.voice.conversation.guess import Guess
from duplexfleet_workers.models.voice.conversation.history import ConversationHistory
from duplexfleet_workers.models.voice.conversation.turn_detector import PausedTurn
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.sdk.batching import in_background
from duplexfleet_workers.sdk.session import Session


class Guesser:
    """Owns a session's one `Guess`. Nothing of it is in a checkpoint: a successor guesses anew.

    `take` alone keeps a wrong guess from the caller, by comparing the two prompts. The other
    methods only save work. `prompt_after` gives the prompt of a plain response to the history,
    with a paused turn added to it, if one is given.
    """

    def __init__(
        self,
        session: Session,
        stages: Stages,
        history: ConversationHistory,
        prompt_after: Callable[[Setup, PausedTurn | None], Prompt],
    ) -> None:
        # Whether the latest turn was followed by the response that a guess foresees. A client that
        # asks for none, or for each with instructions of its own, would waste every guess.
        self.is_response_expected = True
        self._session = session
        self._stages = stages
        self._history = history
        self._prompt_after = prompt_after
        self._guess: Guess | None = None
        # It outlives a guess that has failed or expired, so that one pause gets only one attempt.
        self._turn: PausedTurn | None = None

    def update(self, setup: Setup, turn: PausedTurn | None) -> None:
        """Follow the open turn, which is `None` unless it is likely to be over."""
        if turn == self._turn or (turn is None and self._has_turn_ended()):
            return
        self.discard()
        if turn is not None and self._may_guess(setup):
            prompt = self._prompt_after(setup, turn)
            self._guess, self._turn = Guess(self._session, self._stages, prompt), turn

    def discard_if_outdated(self, setup: Setup) -> None:
        if self._guess is not None:
            open_turn = None if self._has_turn_ended() else self._turn
            if not self._guess.answers(self._prompt_after(setup, open_turn)):
                self.discard()

    def take(self, prompt: Prompt) -> Guess | None:
        """The guess, if it is the reply to exactly this prompt. Call `discard` when it is over."""
        if self._guess is not None and not self._guess.answers(prompt):
            self.discard()
        return self._guess

    def discard(self) -> None:
        if self._guess is not None:
            self._guess.discard()
        self._guess = self._turn = None

    def _has_turn_ended(self) -> bool:
        return self._turn is not None and self._history.find(self._turn.item_id) is not None

    def _may_guess(self, setup: Setup) -> bool:
        model = self._stages.reply_model
        # A recording includes the closing silence, so a listener's prompt cannot be known early.
        if not model.takes_guesses or model.listens or setup.transcribes_only:
            return False
        if in_background.get() or not self.is_response_expected:
            return False
        return not any(response.is_awaited for response in self._stages.open_responses)
