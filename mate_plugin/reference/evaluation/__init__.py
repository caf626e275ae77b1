"""Scoring, comparing and plotting runs."""
