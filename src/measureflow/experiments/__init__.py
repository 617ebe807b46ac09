"""From a config to objects, and from objects to run folders, sweeps and reproductions."""
