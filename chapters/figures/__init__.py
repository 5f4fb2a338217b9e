"""Plotting functions for the chapters. Importing this package applies the book's style."""

import matplotlib.pyplot as plt

from planewise.plotting.style import STYLE

plt.rcParams.update(STYLE)
