"""Real text to score, which needs no download."""

from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """The prose of Python's language reference, which Python ships."""
    each_once = dict.fromkeys(
        " ".join(paragraph.split())
        for text in topics.values()
        for paragraph in text.split("\n\n")
        if paragraph[:1].isalpha()
    )
    return list(each_once)
