"""Records, documents, units and errors that every other layer shares."""
