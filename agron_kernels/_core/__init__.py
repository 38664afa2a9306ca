"""What all features share: argument checks, the choice of a back end, and the handling of tensors and models."""
