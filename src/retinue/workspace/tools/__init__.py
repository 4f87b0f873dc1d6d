"""The workspace's tools, such as Read, Edit and Bash."""
