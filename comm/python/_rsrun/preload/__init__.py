"""--preload: a process that does the imports once, and forks the ranks."""
