"""The files that are likely to hold secrets."""

import re

SECRET_NAME = re.compile(
    r"\.env(?!.*\.(example|sample|template|dist)$)([._-].*)?|.*\.(env|pem|key|p12|pfx|jks|keystore"
    r"|tfstate|kdbx)|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|\.(envrc|netrc|npmrc|pypirc|pgpass"
    r"|git-credentials|ssh|aws|gnupg|kube|azure|dockercfg|\w+_history)|\.?credentials\.(json|toml)"
    r"|secrets?\.(json|ya?ml|toml)",
    re.IGNORECASE | re.DOTALL,
)
SECRET_ENDINGS = ("/.docker/config.json",)
"""The endings of secret files' paths, where only the folder gives them away."""
