"""Figures and interactive widgets. The functions take arrays and tables, and compute no score."""
