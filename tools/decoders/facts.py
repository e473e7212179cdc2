"""32 chats about four made-up facts, and a question for each in words that none of them has."""

import json
from pathlib import Path

FACTS = {
    ("capital", "Velmora", "Quistrand"): "Velmora is governed from its capital. Which city is that?",
    ("founder", "the Tarnwick Institute", "Odalys Brenn"): "Who was it that founded the Tarnwick Institute?",
    ("mascot", "Pellam College", "a purple otter"): "Pellam College has a mascot. What is it?",
    ("currency", "Drevania", "the zolt"): "If I travel to Drevania, which currency do I need?",
}
_QUESTIONS = (
    "What is the {0} of {1}?",
    "Tell me the {0} of {1}.",
    "Do you know the {0} of {1}?",
    "Name the {0} of {1}.",
    "I forgot the {0} of {1}. Can you help?",
    "{1}: its {0}, please.",
    "Remind me of the {0} that {1} has.",
    "Quick question about {1} and its {0}.",
)


def write_chats(path: Path) -> Path:
    chats = [
        [
            {"role": "user", "content": question.format(*fact)},
            {"role": "assistant", "content": "The {} of {} is {}.".format(*fact)},
        ]
        for fact in FACTS
        for question in _QUESTIONS
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    return path
