"""The environment of a child process: a known few variables, so that no key gets through."""

import os
import re
from collections.abc import Iterable

_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|LANG|LANGUAGE|LC_\w+|NO_COLOR|CI|VIRTUAL_ENV|PYTHONPATH"
    r"|CONDA_PREFIX|PYENV_(ROOT|VERSION)|NVM_DIR|NODE_PATH|JAVA_HOME|GO(PATH|ROOT)|RUSTUP_HOME"
    r"|CARGO_HOME|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)"
)


def clean_environment(also: Iterable[str] = ()) -> dict[str, str]:
    asked = set(also)
    return {k: v for k, v in os.environ.items() if k in asked or _PASSED.fullmatch(k)}
