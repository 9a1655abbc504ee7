"""The start-up hook: it connects a rank to its agent, and tells that what the rank is doing."""
