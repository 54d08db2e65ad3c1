"""Text generation with a language model whose key-value cache is its state."""

import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any

from . import _native
from .errors import FormatError, UsageError
from .program import Program
from .session import Session, gets_signals


def generate(
    model: Program | Session,
    prompt: str | Iterable[int],
    *,
    tokenizer: Any = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_tokens: Iterable[int | str] = (),
    start: int = 0,
    methods: Iterable[str] = (),
) -> Iterator[Any]:
    """Streams what follows `prompt`: tokens for tokens, and pieces of text for text.

    Text needs a `tokenizer`: the path of a tokenizer.json, a `tokenizers.Tokenizer`, or transformers' wrapper of one.
    At a `temperature` of zero the likeliest token is always taken. A stop token ends it, and is not given. The prompt
    begins at the position `start`, so the cache is kept up to there. `methods` names those that may be called; by
    default they are all that take tokens and give logits. A full cache raises `CacheFullError`.
    """
    if not isinstance(model, Program | Session):
        raise UsageError(f"expected a depute.Program or a session of one, not {type(model).__name__}")
    session = model._own_session() if isinstance(model, Program) else model
    tokenizer = None if tokenizer is None else _opened(tokenizer)
    if not isinstance(prompt, str):
        tokens = _as_tokens(prompt)
    elif tokenizer is None:
        raise UsageError("a prompt that is text needs a `tokenizer`")
    else:
        tokens = tokenizer.encode(prompt, add_special_tokens=start == 0).ids
    counts = {"max_tokens": max_tokens, "top_k": top_k, "seed": seed, "start": start}
    for name, count in counts.items():
        if count is not None and not 0 <= operator.index(count) < 2**64:
            raise UsageError(f"`{name}` cannot be {count}")
    stops = [_token_of(stop, tokenizer) for stop in _several(stop_tokens)]
    options = {"temperature": temperature, "top_p": top_p, "stop_tokens": stops, "methods": _several(methods)}
    made = _tokens(_native.Generator(session._package, tokens, counts | options), session)
    return _text(tokenizer, tokens, made) if isinstance(prompt, str) else made


def _several(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else list(values)


def _as_tokens(prompt: Any) -> list[int]:
    """A batch of one, as tokenizers give it, is taken too."""
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if len(tokens) == 1 and isinstance(tokens[0], list):
        tokens = tokens[0]
    try:
        return [operator.index(token) for token in tokens]
    except TypeError:
        raise UsageError("a prompt is text, or one sequence of integers") from None


def _opened(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | os.PathLike):
        return getattr(tokenizer, "backend_tokenizer", tokenizer)
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UsageError("text needs Hugging Face's tokenizers: pip install 'depute[text]'") from None
    try:
        return Tokenizer.from_file(os.fspath(tokenizer))
    except Exception as error:  # It raises nothing more specific.
        raise FormatError(f"{os.fspath(tokenizer)} cannot be read as a tokenizer.json: {error}") from None


def _token_of(stop: int | str, tokenizer: Any) -> int:
    if not isinstance(stop, str):
        return operator.index(stop)
    if tokenizer is None:
        raise UsageError("a stop token that is text needs a `tokenizer`")
    tokens: list[int] = tokenizer.encode(stop, add_special_tokens=False).ids
    if len(tokens) != 1:
        raise UsageError(f"{stop!r} is {len(tokens)} tokens, and a stop token must be one")
    return tokens[0]


def _tokens(generator: _native.Generator, session: Session) -> Iterator[int]:
    while True:
        with session._turn.lock:
            token = generator.next_token(session._native, gets_signals())
        if token is None:
            return
        yield token


def _text(tokenizer: Any, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    from tokenizers.decoders import DecodeStream

    # A token's text may depend on those before it, as its leading space does.
    decoder = DecodeStream(skip_special_tokens=True)
    for token in prompt:
        decoder.step(tokenizer, token)
    for token in tokens:
        if piece := decoder.step(tokenizer, token):
            yield piece
