"""Where images and their labels are listed, in what order, and where their bytes lie."""
