"""The files of a run directory: stored fits, the manifest and the table of estimates."""
