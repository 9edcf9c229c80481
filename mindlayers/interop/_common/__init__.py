"""What several importers share: safe reading of files, and pieces for building graphs."""
