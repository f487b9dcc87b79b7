"""Documents to tokens, on all cores, in memory that does not depend on the length of a document or of the corpus."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpt2tool.batching import batched
from gpt2tool.chat import ASCII_SPACE
from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import MAX_MODEL_VOCABULARY
from gpt2tool.formats.shard_file import Tokens, id_type
from gpt2tool.prepare.documents import Document
from gpt2tool.prepare.holdout import Part
from gpt2tool.prepare.split_names import Split
from gpt2tool.tokenizer.bpe import BatchEncoder, Tokenizer

PIECE_CHARACTERS = 1 << 14  # What one core takes at a time.
MAX_PIECE_CHARACTERS = 1 << 20
BATCH_CHARACTERS = 1 << 21
BATCH_PIECES = 1 << 13
BATCHES_IN_FLIGHT = 2  # While the cores encode one batch, Python collects the other's tokens and reads more text.

# No token of GPT-2's crosses from a word into the white space after it.
WORD_END = re.compile(r"(?<=\S)[ \n]")
PROBE_CHARACTERS = 64
PROBES_PER_PIECE = 32
LOOKAHEAD_CHARACTERS = 1 << 12  # What follows a cut inside a word is encoded with it, to test the cut.
MOST_COMPOSED_CHARACTERS = 4  # Unicode composes at most so many characters into one.
_WHITE_SPACE = ASCII_SPACE.encode()


class Piece(NamedTuple):
    text: str
    split: Split
    opens_document: bool
    closes_document: bool = False


def check_vocabulary(tokenizer: Tokenizer) -> None:
    if tokenizer.size > MAX_MODEL_VOCABULARY:
        raise ToolError(
            f"the tokenizer '{tokenizer.origin}' has {tokenizer.size:,} tokens, and the trainer's limit is "
            f"{MAX_MODEL_VOCABULARY:,}; use a smaller one"
        )


class Encoder:
    def __init__(self, tokenizer: Tokenizer, special_tokens: bool = False) -> None:
        """With `special_tokens`, a special token's name in a text becomes that token."""
        check_vocabulary(tokenizer)
        self.tokenizer = tokenizer
        self.opener: Tokens = np.array([tokenizer.document_start], id_type(tokenizer.size))
        self.special_names_seen: Counter[str] = Counter()
        self._special_name = re.compile("|".join(map(re.escape, sorted(tokenizer.special_names, key=len)[::-1])))
        self._encode_batch = tokenizer.compile(special_tokens)
        self.special_tokens = special_tokens
        self._restored = int(tokenizer.adds_space)  # A cut drops the space that the tokenizer will put back.
        missing = tokenizer.missing_bytes
        self._unencodable = re.compile(b"[" + re.escape(missing) + b"]") if missing else None

    def encode(self, texts: list[str], at_start: bool = True) -> list[list[int]]:
        """Without `at_start`, each text follows a special token."""
        encode_batch = self._encode_batch if at_start else self._encode_later
        return [ids.tolist() for ids in encode_batch(texts)] if texts else []

    @cached_property
    def _encode_later(self) -> BatchEncoder:
        later = self.tokenizer.after_a_token()
        return self._encode_batch if later is self.tokenizer else later.compile(self.special_tokens)

    def check_encodable(self, place: str, text: str) -> None:
        """The library would silently drop a byte that has no token."""
        if self._unencodable and (bad := self._unencodable.search(text.encode())):
            raise ToolError(
                f"{place} has the byte {bad.group()[0]:#04x}, for which '{self.tokenizer.origin}' has no token; "
                "remove that character, or use a tokenizer that has all 256 bytes"
            )

    def count_special_names(self, text: str) -> None:
        if names := self._special_name.findall(text):
            self.special_names_seen.update(names)

    def fewest_tokens(self, characters: int) -> int:
        """What a text of this length takes at the least, known without encoding it."""
        return -(-characters // self._longest_token)

    def stream(self, documents: Iterable[Document]) -> Iterator[Tokens]:
        """Each document as the token that opens it and then its text. Empty ones are left out."""
        for batch in self._batches(documents):
            yield np.concatenate([tokens for _, tokens in batch])

    def parts(self, documents: Iterable[Document]) -> Iterator[Part]:
        """The same tokens, with the text that they stand for, so that a split does not depend on the tokenizer.

        White space is no part of that text: a file's last line end does not make it another document.
        """
        name = self.tokenizer.name_of(self.tokenizer.document_start)
        for piece, tokens in itertools.chain.from_iterable(self._batches(documents)):
            texts, runs = [piece.text], [tokens]
            if self.special_tokens and name in piece.text:  # Each such token in it opens another document.
                starts = np.flatnonzero(tokens == self.opener)[int(piece.opens_document) :]
                # The text's own BOS may be the one that opens it, and then nothing comes before its name.
                texts, runs = piece.text.split(name)[-1 - len(starts) :], np.split(tokens, starts)
                texts += [""] * (len(runs) - len(texts))
            for index, run in enumerate(runs):
                content = texts[index].encode().translate(None, _WHITE_SPACE)
                yield Part(piece.split if index or piece.opens_document else None, run, content)

    @cached_property
    def _longest_token(self) -> int:
        """In characters of text. A byte-level token's name has a character for each of its bytes."""
        composed = MOST_COMPOSED_CHARACTERS if self.tokenizer.spec.get("normalizer") else 1
        return max(map(len, self.tokenizer.ids)) * composed

    def _batches(self, documents: Iterable[Document]) -> Iterator[list[tuple[Piece, Tokens]]]:
        pending: deque[Future[list[tuple[Piece, Tokens]]]] = deque()
        with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
            pieces = itertools.chain.from_iterable(map(self._pieces, documents))
            for batch in batched(pieces, lambda piece: len(piece.text), BATCH_CHARACTERS, BATCH_PIECES):
                for piece in batch:
                    if piece.split is not Split.TEST:
                        self.count_special_names(piece.text)
                pending.append(pool.submit(self._tokens_of, batch))
                if len(pending) > BATCHES_IN_FLIGHT:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _tokens_of(self, batch: list[Piece]) -> list[tuple[Piece, Tokens]]:
        encoded = self._encode_batch([piece.text for piece in batch])
        return [(piece, self._framed(piece, ids)) for piece, ids in zip(batch, encoded, strict=True)]

    def _framed(self, piece: Piece, ids: Tokens) -> Tokens:
        """A BOS, and the end of text that goes with it, are added unless the text spells them."""
        start, end = self.tokenizer.document_start, self.tokenizer.end_of_text
        runs = [ids]
        if piece.opens_document and (start == end or start not in ids[:1]):
            runs.insert(0, self.opener)
        if piece.closes_document and start != end and end not in ids[-1:]:
            runs.append(np.array([end], self.opener.dtype))
        return np.concatenate(runs, dtype=self.opener.dtype, casting="unsafe")

    def _pieces(self, document: Document) -> Iterator[Piece]:
        text, start, first = "", 0, True
        for block in document.blocks:
            self.check_encodable(document.place, block)
            text, start = text[start:] + block, 0
            while (cut := self._next_cut(document.place, text, start)) is not None:
                yield Piece(text[start:cut], document.split, first)
                start, first = cut + self._restored, False
        if start < len(text):
            yield Piece(text[start:], document.split, first, closes_document=True)

    def _next_cut(self, place: str, text: str, start: int) -> int | None:
        """A place where cutting changes no token. Each is tested, because tokenizers split words in different ways."""
        if len(text) - start <= PIECE_CHARACTERS:
            return None
        limit = start + MAX_PIECE_CHARACTERS
        word_ends = WORD_END.finditer(text, start + PIECE_CHARACTERS, min(limit, len(text) - PROBE_CHARACTERS))
        for cut in (match.start() for match in itertools.islice(word_ends, PROBES_PER_PIECE)):
            left, right = text[cut - PROBE_CHARACTERS : cut], text[cut : cut + PROBE_CHARACTERS]
            # Single texts are encoded on this thread. A batch of three would queue behind the large batches.
            parts = left, right[self._restored :], left + right
            (before,), (after,), (whole,) = (self.encode([part]) for part in parts)
            if before + after == whole:
                return cut
        if len(text) <= limit + LOOKAHEAD_CHARACTERS:
            return None
        return start + self._cut_inside_a_word(place, text[start : limit + LOOKAHEAD_CHARACTERS])

    def _cut_inside_a_word(self, place: str, text: str) -> int:
        """Here a token can depend on where the word began, so the test takes the whole piece."""
        (whole,) = self.encode([text])
        last = MAX_PIECE_CHARACTERS
        for cut in range(last, max(last - 2 * self._longest_token, 0), -1):
            (after,) = self.encode([text[cut + self._restored :]])
            if whole[-len(after) :] == after and self.encode([text[:cut]]) == [whole[: -len(after)]]:
                return cut
        raise ToolError(
            f"{place} runs for {MAX_PIECE_CHARACTERS:,} characters without a place where '{self.tokenizer.origin}' "
            "lets it be cut into pieces; break it into shorter documents"
        )
