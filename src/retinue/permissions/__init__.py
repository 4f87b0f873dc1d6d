"""Approval, as a tool hook."""
