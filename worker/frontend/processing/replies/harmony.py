"""Harmony: a reply is a run of messages, each with a channel and perhaps a recipient."""

import re

from batchmill.worker.frontend.processing.replies.calls import Call, make_call

_BOUNDARY = re.compile(r"<\|(?:end|call|return)\|>")
_HEADER_START = re.compile(r"\s*(?:<\|start\|>|<\|channel\|>|to=functions\.)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


def read_messages(text: str, wants_calls: bool) -> tuple[list[str], list[str], list[Call]]:
    """The thoughts, the texts for the user, and the calls. Text with no header is for the user."""
    thoughts, words, calls = [], [], []
    for message in _BOUNDARY.split(text):
        header, mark, body = message.partition("<|message|>")
        if not mark and not _HEADER_START.match(header):
            header, body = "", header
        if recipient := _RECIPIENT.search(header):
            try:
                call = make_call(recipient[1].removeprefix("functions."), body)
            except (ValueError, RecursionError):
                call = None
            if call and body and wants_calls:
                calls.append(call)
            else:
                words.append(message)  # its header says what the model was after
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        elif body:
            words.append(body)
    return thoughts, words, calls
