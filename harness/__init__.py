"""What the eval scripts share. Importing this package, or `harness.cli`, does not import torch."""
