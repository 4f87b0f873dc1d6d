"""Downloads from the Hugging Face hub."""

from pathlib import Path

DAY = 86_400


def download(model: str, files: list[str]) -> Path:
    """The folder in the hub's cache that holds a model's files, fetched if they are not there."""
    from huggingface_hub import constants, snapshot_download

    # Its HTTP client cannot connect with a timeout of over 24 days, which some set to mean none.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, DAY)
    return Path(snapshot_download(model, allow_patterns=files))
