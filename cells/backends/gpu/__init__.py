"""What the two GPU kernels share. Only `launching` imports Pallas, which is slow to import."""
