"""Permission rules and approval, as a tool hook."""

from retinue.permissions.policy import Mode, Permissions

__all__ = ["Mode", "Permissions"]
