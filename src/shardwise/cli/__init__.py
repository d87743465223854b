"""Defines the command line, which turns flags into records and records into output."""
