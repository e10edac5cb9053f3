"""Operating system queries: CPU cores, memory, processes and threads."""
