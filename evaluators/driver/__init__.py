"""Runs heads under the horizon rule. Only this package pairs labels with rows."""
