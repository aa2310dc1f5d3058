"""Pages, plots and tables: for a reader, and for a paper."""
