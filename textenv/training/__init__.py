"""Takes optimiser steps, and saves their state. Nothing here imports Gymnasium."""
