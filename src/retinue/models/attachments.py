"""Attachments that are not images. Text goes as text, which every model takes."""

import json
import mimetypes
import re

from retinue.messages import Media, Message, well_formed, wrapped

_TEXT = re.compile(
    r"text/[\w.+-]+|\w+/[\w.-]+\+(json|xml|yaml)|application/(x-)?"
    r"(json[l5]?|jsonlines|ndjson|xml|ya?ml|toml|csv|sql|graphql|(java|ecma|type)script|sh"
    r"|shellscript|python|(la)?tex)|message/rfc822"
)
_CHARSET = re.compile(r'(?i)charset="?([\w-]+)')
_OFFICE = "application/vnd.openxmlformats-officedocument."
_EXTENSIONS = {
    f"{_OFFICE}wordprocessingml.document": ".docx",
    f"{_OFFICE}spreadsheetml.sheet": ".xlsx",
    f"{_OFFICE}presentationml.presentation": ".pptx",
}
"""The extensions of types that `mimetypes` knows only on some machines."""


def is_text(media: Media) -> bool:
    return bool(_TEXT.fullmatch(_bare_type(media)))


def text_of(media: Media) -> str:
    """A text attachment as a model reads it."""
    declared = _CHARSET.search(media.mime)
    encoding = declared[1] if declared else json.detect_encoding(media.data)
    try:
        text = media.data.decode(encoding, "replace")
    except LookupError, UnicodeError:
        text = media.data.decode(errors="replace")
    return wrapped("attachment", f'type="{_bare_type(media)}"', well_formed(text))


def full_text(message: Message) -> str:
    """A message with its text attachments, for where there is room for only one text."""
    return "\n\n".join([message.text, *map(text_of, filter(is_text, message.media))])


def file_name(media: Media) -> str:
    """Make up a file name for an attachment, since providers tell a file's format by its name."""
    mime = _bare_type(media)
    return "document" + (_EXTENSIONS.get(mime) or mimetypes.guess_extension(mime) or ".bin")


def _bare_type(media: Media) -> str:
    return media.mime.partition(";")[0].strip().lower()
