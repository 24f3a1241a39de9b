"""What the eval scripts share. Importing this package, or `ctta_eval.cli`, does not import torch."""
