"""Have a language model answer a prompt, or hold a conversation.

The prompt goes through the model's chat template, if it has one. Without a prompt, each line of the standard input is
the next turn of a conversation.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from graphrt.cli import task_flags
from graphrt.cli.terminal import show, show_piece, tell
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file or its folder, or a .grt")
    add("prompt", nargs="?", metavar="PROMPT", help="a text, or - for all of the standard input")
    add("--system", metavar="TEXT", help="a message that goes first, in place of the template's own")
    add("--plain", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json, if it is not in the model or beside it")
    add("--threads", type=task_flags.count, metavar="N", help="(default: one for each core)")
    task_flags.add_generation(parser)


def run(args: Namespace) -> None:
    from graphrt.tasks.language.generation import Talk

    talk = Talk(args.model, **task_flags.keywords(args, "prompt", "system", "plain"))
    settings = talk.speaker.language.settings
    chats = args.system is not None or bool(settings.chat_template and not settings.completes and not args.plain)
    if args.plain and chats:
        raise GraphrtError("--system is a message of a chat, so it does not go with --plain.")
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for line in _turns() if args.prompt is None else [sys.stdin.read() if args.prompt == "-" else args.prompt]:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _shown(talk.answer(asked if chats else line))
        except GraphrtError as error:
            if args.prompt is not None or not sys.stdin.isatty():
                raise
            tell(f"graphrt: error: {error}")
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _shown(pieces: Iterator[str]) -> str:
    text = ""
    for piece in pieces:
        show_piece(piece)
        text += piece
    show()
    sys.stdout.flush()
    return text
