"""Text that arrives in pieces, read as if it were all there.

Parsers are generators that yield when they need more. They never see where the pieces were cut, so their result
cannot depend on it.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence

type Parse[Result] = Generator[None, None, Result]
Emit = Callable[[str], None]


class MalformedError(Exception):
    """The model's text does not follow the syntax, or ends too early."""


class Stream:
    def __init__(self) -> None:
        self.closed = False
        self._unread = ""
        self._waiting: deque[str] = deque()  # it follows `_unread`, which is searched and copied, so must stay short
        self._since_mark: list[str] = []

    def feed(self, text: str) -> None:
        self._waiting.append(text)

    def mark(self) -> None:
        self._since_mark.clear()

    def undo(self) -> None:
        """Puts back the marker or characters that were read last."""
        self._unread = self._since_mark.pop() + self._unread

    def rewind(self) -> None:
        """Puts back all that was read since the mark."""
        self._waiting.extendleft(reversed([*self._since_mark, self._unread]))
        self._unread = ""
        self.mark()

    def since_mark(self) -> str:
        return "".join(self._since_mark)

    def until(self, markers: Sequence[str], emit: Emit) -> Parse[str | None]:
        """Emits text as soon as it is known to precede any marker. Returns the marker, or None at the end."""
        while True:
            found = [(start + len(each), start, each) for each in markers if (start := self._unread.find(each)) >= 0]
            if found:
                _, start, marker = min(found)
                emit(self._read(start))
                return self._read(len(marker))
            starts = (_partial_start(self._unread, marker) for marker in markers)
            emit(self._read(min(starts, default=len(self._unread))))
            if not (yield from self._more()):
                emit(self._read(len(self._unread)))
                return None

    def read_until(self, *markers: str) -> Parse[tuple[str, str]]:
        """The text before a marker, and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        if marker is None:
            raise MalformedError
        return "".join(pieces), marker

    def read(self, count: int) -> Parse[str]:
        while len(self._unread) < count:
            if not (yield from self._more()):
                raise MalformedError
        return self._read(count)

    def skip_space(self) -> Parse[None]:
        while True:
            self._read(len(self._unread) - len(self._unread.lstrip()))
            if self._unread or not (yield from self._more()):
                return

    def at(self, literal: str) -> Parse[bool]:
        """Whether `literal` comes next."""
        while len(self._unread) < len(literal) and literal.startswith(self._unread):
            if not (yield from self._more()):
                break
        return self._unread.startswith(literal)

    def take(self, literal: str) -> Parse[bool]:
        """Skips white space, and then `literal` if it comes next."""
        yield from self.skip_space()
        found = yield from self.at(literal)
        if found:
            self._read(len(literal))
        return found

    def expect(self, literal: str) -> Parse[None]:
        if not (yield from self.take(literal)):
            raise MalformedError

    def _more(self) -> Parse[bool]:
        """Waits for another piece. False at the end."""
        while not self._waiting:
            if self.closed:
                return False
            yield
        self._unread += self._waiting.popleft()
        return True

    def _read(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if text:
            self._since_mark.append(text)
        return text


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
