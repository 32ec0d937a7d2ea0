"""Text from ids as they come. tokenizers' DecodeStream fails on a stray byte, which a young model often writes."""

from pipeline.data.tokenizing.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.decode, self.latest = tokenizer.decode, prompt
        self.waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that this id completes. Part of a character waits for the rest."""
        self.waiting.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self.latest, self.waiting = self.waiting, []
        return text

    def rest(self) -> str:
        """Decoded after the latest ids, since some tokenizers drop the space that begins a text."""
        before, whole = self.decode(self.latest), self.decode(self.latest + self.waiting)
        return whole[len(before) :] if whole.startswith(before) else self.decode(self.waiting)
