"""Folders and caches, on a disk or in S3."""
