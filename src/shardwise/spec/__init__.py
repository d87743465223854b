"""This package defines the records, documents, units and errors that every other layer shares."""
