"""Scorers, resumable runs, calibration and plots."""
