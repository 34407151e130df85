"""From sample numbers to training batches. The dataset fronts are built on this."""
