"""From IDX files and class folders to labelled images of one size."""
