"""Starting and supervising workers. Only this package knows Ray."""
