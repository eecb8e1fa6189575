"""Other libraries' environments and tools. Each library is imported when its adapter is first called."""
